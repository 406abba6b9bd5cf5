"""The private parts of Lightning that stepwell's callback and plugin rely on."""
