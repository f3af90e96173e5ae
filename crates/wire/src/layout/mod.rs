//! The shape of each message, declared for the guard.
//!
//! A field reads `name: kind [since VERSION] [until VERSION] [tag NUMBER] [else NUMBER]`, with both versions inclusive.
//! A kind is a primitive, `[kind]` for an array, `{ fields }` for a struct, or `({ fields })` for a struct that may be
//! null. Whether anything else may be null is the decoder's concern. `else` gives the number that the
//! [old versions](crate::old_versions) without the field mean, if that is not 0.

/// A message whose layout is declared, so that it can be checked before it is decoded.
pub trait HasLayout {
    #[doc(hidden)]
    const LAYOUT: &'static [Field];
}

/// One API, from version `min` to version `max` inclusive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct VersionRange {
    pub key: kafka_protocol::messages::ApiKey,
    pub min: i16,
    pub max: i16,
}

#[derive(Debug)]
pub struct Field {
    pub(crate) name: &'static str,
    pub(crate) kind: Kind,
    since: i16,
    until: i16,
    pub(crate) tag: Option<u32>,
    pub(crate) implied: i64,
}

#[derive(Debug)]
pub(crate) enum Kind {
    Boolean,
    /// A number or UUID of so many bytes.
    Fixed(usize),
    String,
    Bytes,
    Array(&'static Kind),
    Struct(&'static [Field]),
    /// A byte that is 1 if the struct follows.
    OptionalStruct(&'static [Field]),
}

impl Field {
    pub(crate) fn is_in(&self, version: i16) -> bool {
        (self.since..=self.until).contains(&version)
    }
}

macro_rules! layouts {
    (requests: $($key:ident $min:literal..=$max:literal: $message:ident $fields:tt)*) => {
        layouts! { $($message $fields)* }

        /// Every API that has layouts, in order of key.
        pub const SUPPORTED: &[super::VersionRange] = &[
            $(super::VersionRange { key: kafka_protocol::messages::ApiKey::$key, min: $min, max: $max }),*
        ];

        /// Calls a macro with the name of every request type that has a layout, for tests and fuzz targets.
        #[macro_export]
        macro_rules! with_request_types {
            ($callback:ident) => { $callback! { $($message)* } };
            ($callback:ident, $argument:tt) => { $callback! { $argument: $($message)* } };
        }

        pub(crate) fn response_by_key(key: i16) -> Option<&'static [Field]> {
            use kafka_protocol::messages::*;
            use kafka_protocol::protocol::Request;
            const ALL: &[(i16, &[Field])] = &[$(($message::KEY, <$message as Request>::Response::LAYOUT)),*];
            ALL.iter().find(|(known, _)| *known == key).map(|(_, layout)| *layout)
        }

        pub(crate) fn by_key(key: i16) -> Option<&'static [Field]> {
            use kafka_protocol::messages::*;
            use kafka_protocol::protocol::Request;
            [$(($message::KEY, $message::LAYOUT)),*].iter().find(|(known, _)| *known == key).map(|(_, layout)| *layout)
        }
    };
    ($($message:ident $fields:tt)*) => {
        use super::{Field, HasLayout, Kind};
        $(impl HasLayout for kafka_protocol::messages::$message {
            const LAYOUT: &'static [Field] = layouts!(@fields $fields);
        })*
    };
    (@fields { $(
        $name:ident: $kind:tt $(since $since:literal)? $(until $until:literal)? $(tag $tag:literal)?
        $(else $implied:literal)?
    ),* $(,)? }) => {
        &[$(Field {
            name: stringify!($name),
            kind: layouts!(@kind $kind),
            since: [$($since,)? 0][0],
            until: [$($until,)? i16::MAX][0],
            tag: [$(Some($tag),)? None][0],
            implied: [$($implied,)? 0][0],
        }),*]
    };
    (@kind bool) => { Kind::Boolean };
    (@kind uuid) => { Kind::Fixed(16) };
    (@kind string) => { Kind::String };
    (@kind bytes) => { Kind::Bytes };
    (@kind $number:ident) => { Kind::Fixed(size_of::<$number>()) };
    (@kind [$element:tt]) => { Kind::Array(&layouts!(@kind $element)) };
    (@kind ($fields:tt)) => { Kind::OptionalStruct(layouts!(@fields $fields)) };
    (@kind $fields:tt) => { Kind::Struct(layouts!(@fields $fields)) };
}

#[macro_use]
pub(crate) mod requests;
mod responses;
