"""Plans, runs, resumes and finalizes a sweep."""
