"""stepwell inside other libraries' trainers. Importing one of these imports that library."""
