//! Generates the gRPC code for every file in `proto/`, without protoc.

use std::error::Error;
use std::fs;

fn main() -> Result<(), Box<dyn Error>> {
    // A link to the workspace's folder, so that `cargo package` takes the files along.
    let folder = "proto";
    println!("cargo::rerun-if-changed={folder}");
    let mut files = fs::read_dir(folder)?.map(|file| Ok(file?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|path| path.extension().is_some_and(|extension| extension == "proto"));
    files.sort();
    // openraft demands this of what its log holds.
    let serde = "#[derive(serde::Serialize, serde::Deserialize)]";
    tonic_prost_build::configure()
        .bytes(".")
        .build_transport(false)
        .message_attribute(".highwater.raft.v1.Decision", serde)
        .message_attribute(".highwater.controller.v1.Identity", serde)
        .compile_fds(protox::compile(files, [folder])?)?;
    Ok(())
}
