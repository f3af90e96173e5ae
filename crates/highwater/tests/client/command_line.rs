//! Runs the command line against a cluster.

use std::process::Stdio;

use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

use crate::support::{Site, in_time};

#[derive(Debug)]
pub struct Run {
    pub code: Option<i32>,
    pub output: String,
    pub errors: String,
}

pub fn spawn(bootstrap: &str, line: &str) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_highwater"));
    command.args(line.split(' ')).env("HIGHWATER_BOOTSTRAP_SERVER", bootstrap).kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

pub async fn finish(child: Child) -> Run {
    let ended = in_time("the command", child.wait_with_output()).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Run { code: ended.status.code(), output: text(ended.stdout), errors: text(ended.stderr) }
}

impl Site {
    pub async fn pipe(&self, input: &str, line: &str) -> Run {
        let mut child = spawn(&self.bootstrap, line);
        child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
        finish(child).await
    }

    pub async fn run(&self, line: &str) -> Run {
        self.pipe("", line).await
    }

    pub async fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --json")).await.succeeds()).unwrap()
    }
}

impl Run {
    #[track_caller]
    pub fn succeeds(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.output
    }

    #[track_caller]
    pub fn fails_with(self, message: &str) -> String {
        assert!(self.code == Some(1) && self.errors.contains(message), "{self:?}");
        self.output
    }
}
