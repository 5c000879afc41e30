"""Builds a confhead cache from raw nuScenes."""
