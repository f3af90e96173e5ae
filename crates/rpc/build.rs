//! Generates the gRPC code for every file in `proto/`, without protoc.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    // This is a symbolic link to the workspace's folder, so that `cargo package` includes the files.
    let folder = "proto";
    println!("cargo::rerun-if-changed={folder}");
    let mut files = fs::read_dir(folder)?.map(|file| Ok(file?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|path| path.extension().is_some_and(|extension| extension == "proto"));
    files.sort();
    let descriptors = protox::compile(files, [folder])?;
    // For the test that no field changes its number or type.
    let mut fields = String::new();
    for file in &descriptors.file {
        let mut messages: Vec<_> = file.message_type.iter().map(|it| (file.package().to_owned(), it)).collect();
        while let Some((scope, message)) = messages.pop() {
            let name = format!("{scope}.{}", message.name());
            for field in &message.field {
                let number = field.number();
                let label = field.label();
                let kind = field.r#type();
                writeln!(fields, "{name} {number} {label:?} {kind:?}{}", field.type_name())?;
            }
            messages.extend(message.nested_type.iter().map(|nested| (name.clone(), nested)));
        }
        for service in &file.service {
            for method in &service.method {
                let input = method.input_type();
                let output = method.output_type();
                writeln!(fields, "/{}.{}/{} {input} {output}", file.package(), service.name(), method.name())?;
            }
        }
    }
    fs::write(Path::new(&env::var("OUT_DIR")?).join("fields.txt"), fields)?;
    // openraft requires serde for the types in its log.
    let serde = "#[derive(serde::Serialize, serde::Deserialize)]";
    tonic_prost_build::configure()
        .bytes(".")
        .build_transport(false)
        .message_attribute(".highwater.raft.v1.Decision", serde)
        .message_attribute(".highwater.controller.v1.Identity", serde)
        .compile_fds(descriptors)?;
    Ok(())
}
