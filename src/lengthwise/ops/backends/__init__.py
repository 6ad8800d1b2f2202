"""The code behind the ops. `dispatch` picks one backend for each call."""
