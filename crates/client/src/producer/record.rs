//! A record to send, and the serializers that turn its key and value into bytes.

use std::borrow::Cow;

use crate::{BoxError, Raw};

/// A record to send. It borrows everything, and is copied once, into its batch.
///
/// ```
/// use highwater_client::Record;
///
/// let record = Record::new("orders").key("customer-7").value(b"3 apples").header("source", "web");
/// let tombstone = Record::new("orders").key("customer-7");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Record<'a, K = Null, V = Null> {
    pub(super) envelope: Envelope<'a>,
    pub(super) key: K,
    pub(super) value: V,
}

/// The key or value of a [`Record`] that was given none.
#[derive(Clone, Copy, Debug)]
pub struct Null;

/// Turns a key or value of type `T` into bytes.
pub trait Serializer<T: ?Sized> {
    /// Returns the bytes to store, which may borrow from the value.
    fn serialize<'a>(&self, topic: &str, value: &'a T) -> Result<Cow<'a, [u8]>, BoxError>;
}

/// What a producer with the serializer `S` takes as a key or value: `&T`, `Option<&T>` or [`Null`].
pub trait Field<S>: sealed::Sealed {
    #[doc(hidden)]
    fn to_bytes(&self, serializer: &S, topic: &str) -> Result<Option<Cow<'_, [u8]>>, BoxError>;
}

#[derive(Clone, Debug)]
pub(super) struct Envelope<'a> {
    pub topic: &'a str,
    pub partition: Option<i32>,
    pub timestamp: Option<i64>,
    pub headers: Vec<(&'a [u8], Option<&'a [u8]>)>,
}

impl<'a> Record<'a> {
    /// Returns a record for this topic, with a null key and a null value.
    pub fn new(topic: &'a str) -> Self {
        Self {
            envelope: Envelope { topic, partition: None, timestamp: None, headers: Vec::new() },
            key: Null,
            value: Null,
        }
    }
}

impl<'a, K, V> Record<'a, K, V> {
    /// Sets the key: a reference, or an optional one.
    pub fn key<T>(self, key: T) -> Record<'a, T, V> {
        Record { envelope: self.envelope, key, value: self.value }
    }

    /// Sets the value: a reference, or an optional one.
    pub fn value<T>(self, value: T) -> Record<'a, K, T> {
        Record { envelope: self.envelope, key: self.key, value }
    }

    /// Sends it to this partition, without asking the partitioner.
    pub fn partition(mut self, partition: i32) -> Self {
        self.envelope.partition = Some(partition);
        self
    }

    /// Sets the timestamp, in milliseconds since 1970. The default is the time of sending.
    pub fn timestamp(mut self, milliseconds: i64) -> Self {
        self.envelope.timestamp = Some(milliseconds);
        self
    }

    /// Adds a header. Names may repeat, and their order is kept.
    pub fn header(self, name: &'a str, value: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        self.raw_header(name.as_bytes(), Some(value.as_ref()))
    }

    /// Adds a header in the form that a consumer receives it in, where the value may be null.
    pub fn raw_header(mut self, name: &'a [u8], value: Option<&'a [u8]>) -> Self {
        self.envelope.headers.push((name, value));
        self
    }
}

impl<T: AsRef<[u8]> + ?Sized> Serializer<T> for Raw {
    fn serialize<'a>(&self, _: &str, value: &'a T) -> Result<Cow<'a, [u8]>, BoxError> {
        Ok(Cow::Borrowed(value.as_ref()))
    }
}

impl<S> Field<S> for Null {
    fn to_bytes(&self, _: &S, _: &str) -> Result<Option<Cow<'_, [u8]>>, BoxError> {
        Ok(None)
    }
}

impl<S: Serializer<T>, T: ?Sized> Field<S> for &T {
    fn to_bytes(&self, serializer: &S, topic: &str) -> Result<Option<Cow<'_, [u8]>>, BoxError> {
        serializer.serialize(topic, *self).map(Some)
    }
}

impl<S: Serializer<T>, T: ?Sized> Field<S> for Option<&T> {
    fn to_bytes(&self, serializer: &S, topic: &str) -> Result<Option<Cow<'_, [u8]>>, BoxError> {
        self.map(|value| serializer.serialize(topic, value)).transpose()
    }
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Null {}
    impl<T: ?Sized> Sealed for &T {}
    impl<T: ?Sized> Sealed for Option<&T> {}
}
