"""The descent loop, its step rules and activations, and the checks that an energy fell."""
