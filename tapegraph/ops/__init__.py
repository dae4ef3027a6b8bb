"""One file for each family of ops. An op is one function holding its forward and its backward."""
