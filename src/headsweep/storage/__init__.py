"""The sweep directory, on a disk or on S3."""
