//! Takes the names of hidden topics out of a group's description.
//!
//! Members write their subscriptions and assignments themselves. Only what can be read and checked is passed on, so
//! an assignor's own data, which often lists topics, never is.

use bytes::{BufMut, Bytes};

use crate::coordinator::codec::Reader;
use crate::group::state::{CONSUMER, GroupMetadataValue};

const OWNED_PARTITIONS_SINCE: i16 = 1;
const GENERATION_SINCE: i16 = 2;
const RACK_SINCE: i16 = 3;
/// What a later version adds is left out.
const LATEST_VERSION: i16 = 3;

/// If a member reads a hidden topic, all subscriptions and assignments are left out, as they are during a rebalance.
pub fn hide_topics(group_metadata: &mut GroupMetadataValue, is_visible: impl Fn(&str) -> bool) {
    let mut shown = Vec::new();
    if *group_metadata.protocol_type == *CONSUMER {
        let members = group_metadata.members.iter().map(|member| {
            Some((subscription(&member.subscription, &is_visible)?, assignment(&member.assignment, &is_visible)?))
        });
        shown = members.collect::<Option<_>>().unwrap_or_default();
    }
    let mut shown = shown.into_iter();
    for member in &mut group_metadata.members {
        (member.subscription, member.assignment) = shown.next().unwrap_or_default();
    }
}

/// Returns `None` if the subscription is malformed, or names a hidden topic. A subscription may end after any field, as
/// kafka-go's does.
fn subscription(bytes: &[u8], is_visible: &impl Fn(&str) -> bool) -> Option<Bytes> {
    let mut reader = Reader(bytes);
    let mut out = Vec::new();
    let Some(version) = copy_version(&mut reader, &mut out) else { return Some(Bytes::new()) };
    out.put_slice(span(&mut reader, |reader| {
        (0..reader.i32()?).try_for_each(|_| is_visible(reader.nullable_str()??).then_some(()))
    })?);
    skip_user_data(&mut reader, &mut out)?;
    if version >= OWNED_PARTITIONS_SINCE && !reader.0.is_empty() {
        let mut owned = Vec::new();
        for _ in 0..reader.i32()? {
            let (topic, entry) = topic_with_partitions(&mut reader)?;
            owned.extend(is_visible(topic).then_some(entry));
        }
        out.put_i32(owned.len() as i32);
        owned.into_iter().for_each(|entry| out.put_slice(entry));
    }
    if version >= GENERATION_SINCE && !reader.0.is_empty() {
        out.put_i32(reader.i32()?);
    }
    if version >= RACK_SINCE && !reader.0.is_empty() {
        out.put_slice(span(&mut reader, |reader| reader.nullable_str().map(drop))?);
    }
    Some(out.into())
}

/// Returns `None` if the assignment is malformed, or names a hidden topic.
fn assignment(bytes: &[u8], is_visible: &impl Fn(&str) -> bool) -> Option<Bytes> {
    let mut reader = Reader(bytes);
    let mut out = Vec::new();
    if copy_version(&mut reader, &mut out).is_none() {
        return Some(Bytes::new());
    }
    out.put_slice(span(&mut reader, |reader| {
        (0..reader.i32()?).try_for_each(|_| is_visible(topic_with_partitions(reader)?.0).then_some(()))
    })?);
    skip_user_data(&mut reader, &mut out)?;
    Some(out.into())
}

fn copy_version(reader: &mut Reader<'_>, out: &mut Vec<u8>) -> Option<i16> {
    let version = reader.i16()?.min(LATEST_VERSION);
    out.put_i16(version);
    Some(version)
}

/// Skips the user data, and writes empty data in its place. Null stays null, and nothing is written if the input has
/// ended.
fn skip_user_data(reader: &mut Reader<'_>, out: &mut Vec<u8>) -> Option<()> {
    if reader.0.is_empty() {
        return Some(());
    }
    let length = reader.i32()?;
    reader.0.split_off(..usize::try_from(length).unwrap_or(0))?;
    out.put_i32(length.clamp(-1, 0));
    Some(())
}

/// Returns the topic's name, and the bytes of the whole entry.
fn topic_with_partitions<'a>(reader: &mut Reader<'a>) -> Option<(&'a str, &'a [u8])> {
    let topic = Reader(reader.0).nullable_str()??;
    let entry = span(reader, |reader| {
        reader.nullable_str()?;
        (0..reader.i32()?).try_for_each(|_| reader.i32().map(drop))
    })?;
    Some((topic, entry))
}

/// Returns the bytes that `read` takes.
fn span<'a>(reader: &mut Reader<'a>, read: impl FnOnce(&mut Reader<'a>) -> Option<()>) -> Option<&'a [u8]> {
    let before = reader.0;
    read(reader)?;
    Some(&before[..before.len() - reader.0.len()])
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPEN: &[u8] = b"\0\x04open";
    const SECRET: &[u8] = b"\0\x06secret";
    const NONE: &[u8] = b"\0\0\0\0";
    const ONE: &[u8] = b"\0\0\0\x01";
    const PARTITIONS: &[u8] = b"\0\0\0\x01\0\0\0\x07";
    const USER_DATA: &[u8] = b"\0\0\0\x06secret";
    const GENERATION_AND_RACK: &[u8] = b"\0\0\0\x09\0\x01r";

    fn is_open(topic: &str) -> bool {
        topic == "open"
    }

    #[test]
    fn a_subscription_keeps_only_what_names_no_hidden_topic() {
        let owned = [b"\0\0\0\x02", SECRET, PARTITIONS, OPEN, PARTITIONS].concat();
        let sent = [b"\0\x04", ONE, OPEN, USER_DATA, &owned, GENERATION_AND_RACK, SECRET].concat();
        let shown = [b"\0\x03", ONE, OPEN, NONE, ONE, OPEN, PARTITIONS, GENERATION_AND_RACK].concat();
        assert_eq!(subscription(&sent, &is_open).unwrap(), shown);
        assert_eq!(subscription(&shown, &is_open).unwrap(), shown);
        let readable = (2..shown.len()).filter_map(|length| subscription(&shown[..length], &is_open));
        // These are the ends of the topics, the user data, the owned partitions and the generation.
        assert_eq!(readable.collect::<Vec<_>>(), [12, 16, 34, 38].map(|length| &shown[..length]));
        assert_eq!(subscription(&[b"\0\0", ONE, SECRET, NONE].concat(), &is_open), None);
    }

    #[test]
    fn kafka_gos_subscription_is_shown_although_it_lacks_the_owned_partitions() {
        let of = |topic, user_data| [b"\0\x01", ONE, topic, user_data].concat();
        assert_eq!(subscription(&of(OPEN, USER_DATA), &is_open).unwrap(), of(OPEN, NONE));
        assert_eq!(subscription(&of(SECRET, NONE), &is_open), None);
    }

    #[test]
    fn an_assignment_loses_its_assignors_data() {
        let of = |topic, user_data| [b"\0\0", ONE, topic, PARTITIONS, user_data].concat();
        assert_eq!(assignment(&of(OPEN, USER_DATA), &is_open).unwrap(), of(OPEN, NONE));
        assert_eq!(assignment(&of(SECRET, NONE), &is_open), None);
    }
}
