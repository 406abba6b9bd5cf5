"""The `stepwell` command, a client of the public interface."""
