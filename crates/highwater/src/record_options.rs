//! The options with which `scenario run`, `chaos` and `check` write a recording.

use std::io;
use std::path::PathBuf;

use highwater_lab::internal::{Recording, Records};

#[derive(clap::Args)]
pub struct RecordOptions {
    /// Write the run to one HTML file, which replays in a browser with no cluster
    #[arg(long, value_name = "FILE.html")]
    record: Option<PathBuf>,
    /// Put keys and values of records into that file too
    #[arg(long, requires = "record")]
    record_contents: bool,
}

impl RecordOptions {
    /// Creates the file, if one is asked for.
    pub fn start(&self) -> io::Result<Recording> {
        let records = if self.record_contents { Records::Shown } else { Records::Hidden };
        self.record.as_ref().map_or_else(|| Ok(Recording::default()), |path| Recording::create(path, records))
    }
}
