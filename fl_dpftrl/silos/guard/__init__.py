"""Keeps a silo's SuperNode to the apps that the silo has read and approved."""
