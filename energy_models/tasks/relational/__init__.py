"""The tasks `order`, `set`, `sort` and `math`, which compare Abstractors with their baselines."""
