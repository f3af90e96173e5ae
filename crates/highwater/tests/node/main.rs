//! Tests of running nodes, with the real program.

mod operating;
mod server;
mod support;
mod up;
