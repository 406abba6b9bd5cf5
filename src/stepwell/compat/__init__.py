"""Every use of a private API of torch or another library, a file for each subject."""
