"""Which trial comes next. Policy only: the gate, the models and the clock are passed in."""
