//! Follows what consumers fetch and commit, and notes each commit that passes offsets which nobody in the group fetched.
//!
//! A Fetch request names no group, so a fetch counts for every group that its client id has spoken for.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use highwater_client::TopicPartition;

use super::observations::Request;

/// The memory for all of this. With a part of it missing any commit could look wrong, so beyond it none is judged.
const MAX_BYTES: usize = 32 << 20;
/// The estimated memory of an entry in a map, without its names.
const ENTRY_BYTES: usize = 512;
/// Beyond this many ranges for one client and partition, the lowest two are joined.
const MAX_RANGES: usize = 16;
/// The skips that are kept for one partition.
const MAX_SKIPS: usize = 64;

#[derive(Clone, Debug, Default)]
pub(super) struct Consumers {
    partitions: BTreeMap<TopicPartition, Partition>,
    groups: HashMap<Arc<str>, Group>,
    bytes: usize,
    pub commits: u64,
    /// How many skips were dropped for lack of room.
    pub forgotten_skips: u64,
    /// This is set once a fetch could not be recorded.
    pub is_incomplete: bool,
}

/// A commit of one partition's offset, which has taken effect.
#[derive(Clone, Debug)]
pub(super) struct Commit {
    pub request: Request,
    pub group: Arc<str>,
    pub partition: TopicPartition,
    pub offset: i64,
    /// Whether it named a generation or was part of a transaction. An administrator's commit does neither.
    pub is_from_consumer: bool,
}

/// What a client got for one partition of a Fetch request.
#[derive(Clone, Copy, Debug)]
pub(super) enum Fetched {
    /// The records up to this offset.
    Until(i64),
    Nothing,
    OutOfRange,
}

/// Offsets that a commit has passed, and that had not been fetched by then.
#[derive(Clone, Debug)]
pub(super) struct Skip {
    pub request: Request,
    pub group: Arc<str>,
    pub offsets: Range<i64>,
    /// Whether the consumer jumped there because its position was out of range.
    pub is_reset: bool,
    /// Whether the group has read its offset since. Until then, a fetch from that offset shows a seek on purpose.
    was_read_back: bool,
}

#[derive(Clone, Debug, Default)]
struct Group {
    clients: BTreeSet<Arc<str>>,
    has_members: bool,
}

#[derive(Clone, Debug, Default)]
struct Partition {
    /// By client id.
    readers: HashMap<Arc<str>, Reader>,
    /// By group.
    positions: HashMap<Arc<str>, Position>,
    skips: Vec<Skip>,
}

#[derive(Clone, Debug)]
struct Reader {
    /// What it has fetched, in order and apart. An empty range is an offset that it asked for.
    ranges: Vec<Range<i64>>,
    connection: u64,
    last_fetch: Instant,
    /// The offset of its last fetch, if that was out of range.
    out_of_range: Option<i64>,
    /// Its latest jump forward after such a fetch.
    reset: Option<Range<i64>>,
}

#[derive(Clone, Copy, Debug)]
struct Position {
    committed: Option<i64>,
    /// When the group first asked for its offset. Earlier fetches were not its own.
    since: Option<Instant>,
}

impl Consumers {
    /// Notes that a client has spoken for a group.
    pub fn join(&mut self, client: &Arc<str>, group: &Arc<str>, is_member: bool) {
        let entry = self.groups.entry(group.clone()).or_default();
        entry.has_members |= is_member;
        if entry.clients.insert(client.clone()) {
            self.charge(client.len() + group.len());
        }
    }

    /// Notes the committed offset that a client was told.
    pub fn read_offset(
        &mut self,
        request: &Request,
        group: &Arc<str>,
        partition: &TopicPartition,
        offset: Option<i64>,
    ) {
        self.join(&request.client.id, group, false);
        let state = self.partitions.entry(partition.clone()).or_default();
        state.skips.iter_mut().filter(|skip| skip.group == *group).for_each(|skip| skip.was_read_back = true);
        let earlier = state.positions.get(group).filter(|earlier| offset.is_some() || earlier.committed.is_none());
        let since = earlier.map_or(Some(request.sent), |earlier| earlier.since);
        if state.positions.insert(group.clone(), Position { committed: offset, since }).is_none() {
            self.charge(group.len() + partition.topic().len());
        }
    }

    pub fn fetch(&mut self, request: &Request, partition: &TopicPartition, offset: i64, fetched: Fetched) {
        let client = &request.client.id;
        let state = self.partitions.entry(partition.clone()).or_default();
        let is_new = !state.readers.contains_key(client);
        let reader = state.readers.entry(client.clone()).or_insert_with(|| Reader {
            ranges: Vec::new(),
            connection: request.connection,
            last_fetch: request.sent,
            out_of_range: None,
            reset: None,
        });
        reader.connection = request.connection;
        reader.last_fetch = reader.last_fetch.max(request.sent);
        let range = match fetched {
            Fetched::Until(end) => offset..end.max(offset),
            Fetched::Nothing | Fetched::OutOfRange => offset..offset,
        };
        if let Some(earlier) = reader.out_of_range.take().filter(|&earlier| earlier < offset) {
            reader.reset = Some(earlier..offset);
        }
        reader.out_of_range = matches!(fetched, Fetched::OutOfRange).then_some(offset);
        reader.add(range.clone());
        state.skips.retain(|skip| {
            let is_seek = offset == skip.offsets.end && !skip.is_reset && !skip.was_read_back;
            let is_covered = range.start <= skip.offsets.start && skip.offsets.end <= range.end;
            !((is_seek || is_covered) && self.groups[&skip.group].clients.contains(client))
        });
        if is_new {
            self.charge(client.len() + partition.topic().len());
        }
    }

    /// `is_open` says whether a connection is still open.
    pub fn commit(&mut self, commit: Commit, is_open: impl Fn(u64) -> bool) {
        let Commit { request, group: name, partition, offset, is_from_consumer } = commit;
        self.commits += 1;
        let state = self.partitions.entry(partition.clone()).or_default();
        let earlier = state.positions.get(&name).copied();
        let Position { committed, since } = earlier.unwrap_or(Position { committed: None, since: None });
        state.positions.insert(name.clone(), Position { committed: Some(offset), since });
        let group = self.groups.entry(name.clone()).or_default();
        let readers = Vec::from_iter(group.clients.iter().filter_map(|client| state.readers.get(client)));

        // A consumer that assigns itself partitions commits just as an administrator does. But it is fetching meanwhile.
        let is_fetching = state.readers.get(&request.client.id).is_some_and(|reader| is_open(reader.connection));
        let has_fetched = readers.iter().any(|reader| Some(reader.last_fetch) >= since);
        let mut skipped = Vec::new();
        if has_fetched && (is_from_consumer || (is_fetching && !group.has_members)) && committed < Some(offset) {
            let ranges = || readers.iter().flat_map(|reader| &reader.ranges);
            let reached = ranges().map(|range| range.end).chain(committed).max().unwrap_or(offset);
            skipped.push((reached..offset, false));
            let resets = readers.iter().filter_map(|reader| reader.reset.clone());
            let passed = resets.filter(|jump| committed.is_some_and(|it| it <= jump.start) && jump.end <= offset);
            skipped.extend(passed.map(|jump| (jump, true)));
        }
        let mut added = usize::from(earlier.is_none());
        for (offsets, is_reset) in skipped.into_iter().filter(|(offsets, _)| !offsets.is_empty()) {
            if state.skips.len() == MAX_SKIPS {
                self.forgotten_skips += 1;
                continue;
            }
            // The room of skips that were taken back is used again, so it is charged only when the list grows.
            let capacity = state.skips.capacity();
            let (request, group) = (request.clone(), name.clone());
            state.skips.push(Skip { request, group, offsets, is_reset, was_read_back: false });
            added += state.skips.capacity() - capacity;
        }
        (0..added).for_each(|_| self.charge(name.len() + partition.topic().len()));
    }

    pub fn forget_topic(&mut self, topic: &str) {
        self.partitions.retain(|partition, _| partition.topic() != topic);
    }

    pub fn skips(&self) -> impl Iterator<Item = (&TopicPartition, &Skip)> {
        let partitions = self.partitions.iter().filter(|_| !self.is_incomplete);
        partitions.flat_map(|(partition, state)| state.skips.iter().map(move |skip| (partition, skip)))
    }

    /// Returns the parts of a skip that its group has not fetched since.
    pub fn never_fetched(&self, partition: &TopicPartition, skip: &Skip) -> Vec<Range<i64>> {
        let mut left = Vec::from([skip.offsets.clone()]);
        for fetched in self.readers(partition, skip).flat_map(|reader| &reader.ranges) {
            let parts =
                |left: &Range<i64>| [left.start..left.end.min(fetched.start), left.start.max(fetched.end)..left.end];
            left = left.iter().flat_map(parts).filter(|part| !part.is_empty()).collect();
        }
        left
    }

    /// Returns the connections over which a skip's group last fetched the partition.
    pub fn connections(&self, partition: &TopicPartition, skip: &Skip) -> impl Iterator<Item = u64> {
        self.readers(partition, skip).map(|reader| reader.connection)
    }

    fn readers(&self, partition: &TopicPartition, skip: &Skip) -> impl Iterator<Item = &Reader> {
        let state = &self.partitions[partition];
        self.groups[&skip.group].clients.iter().filter_map(|client| state.readers.get(client))
    }

    fn charge(&mut self, name_bytes: usize) {
        self.bytes += ENTRY_BYTES + name_bytes;
        if self.bytes > MAX_BYTES {
            *self = Self { commits: self.commits, is_incomplete: true, ..Self::default() };
        }
    }
}

impl Reader {
    fn add(&mut self, mut added: Range<i64>) {
        self.ranges.retain(|range| {
            let is_apart = range.end < added.start || added.end < range.start;
            if !is_apart {
                added = range.start.min(added.start)..range.end.max(added.end);
            }
            is_apart
        });
        self.ranges.insert(self.ranges.partition_point(|range| range.start < added.start), added);
        if self.ranges.len() > MAX_RANGES {
            self.ranges[0].end = self.ranges.remove(1).end;
        }
    }
}
