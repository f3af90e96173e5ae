//! The segments of one log.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock};

use highwater_metadata::Offset;

use crate::files::PartitionDir;
use crate::segment::Segment;

/// Reads as a list. A blank log has one empty segment at offset 0, which is allocated only when the list is first used.
#[derive(Debug)]
pub(crate) struct SegmentList {
    folder: Arc<PartitionDir>,
    segments: OnceLock<Vec<Segment>>,
}

impl SegmentList {
    pub fn blank(folder: Arc<PartitionDir>) -> Self {
        Self { folder, segments: OnceLock::new() }
    }

    pub fn set(&mut self, segments: Vec<Segment>) {
        self.segments = segments.into();
    }

    /// Returns the segments, or none for a blank log. What runs for every idle log uses this.
    #[inline]
    pub fn allocated(&self) -> &[Segment] {
        self.segments.get().map_or(&[], Vec::as_slice)
    }
}

impl Deref for SegmentList {
    type Target = Vec<Segment>;

    #[inline]
    fn deref(&self) -> &Vec<Segment> {
        self.segments.get_or_init(|| vec![Segment::planned(&self.folder, Offset(0), None)])
    }
}

impl DerefMut for SegmentList {
    #[inline]
    fn deref_mut(&mut self) -> &mut Vec<Segment> {
        let _: &Vec<Segment> = self;
        self.segments.get_mut().expect("reading the list has allocated it")
    }
}
