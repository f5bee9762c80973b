"""The task detect answers each picture with labelled boxes."""
