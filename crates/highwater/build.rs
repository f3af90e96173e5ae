//! Has the linker put the functions of a write's round trip side by side; see "Code layout" in docs/performance.md.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

const SCRIPT: &str = "hot-functions.ld";

fn main() {
    println!("cargo::rerun-if-changed={SCRIPT}");
    let script = Path::new(&variable("CARGO_MANIFEST_DIR")).join(SCRIPT);
    let argument = format!("-Wl,-T,{}", script.display());
    if variable("PROFILE") == "release" && linker_accepts(&argument) {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
}

/// LLVM's linker and GNU ld read such a script, but mold, gold and Apple's linker do not.
fn linker_accepts(argument: &str) -> bool {
    let directory = variable("OUT_DIR");
    let source = Path::new(&directory).join("empty.rs");
    fs::write(&source, "fn main() {}").expect("Cargo has made the directory");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.arg(source).args(["--out-dir", &directory, "--target", &variable("TARGET")]);
    rustc.args(variable("CARGO_ENCODED_RUSTFLAGS").split('\x1f').filter(|flag| !flag.is_empty()));
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.arg(format!("-Clink-arg={argument}")).output().is_ok_and(|output| output.status.success())
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("cannot read {name}, which Cargo sets: {error}"))
}
