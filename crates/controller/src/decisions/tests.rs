//! Each rule of the controller, against a decider whose records are applied at once.
