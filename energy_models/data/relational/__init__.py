"""The data of the relational tasks: three generated sets, and questions with answers."""
