//! Parses a setting's text as a Rust type.

use std::marker::PhantomData;
use std::time::Duration;

use super::Setting;
use super::row::items;

/// A setting, and the type that it is read as. They are all in [`keys`](super::keys).
#[derive(Debug)]
pub struct Key<T> {
    pub row: &'static Setting,
    pub(super) value: PhantomData<fn() -> T>,
}

/// A type that settings are read as.
///
/// An `Option` is `None` for a setting that has no value. For a number it is also `None` when the number means "no
/// limit": when it is negative, or the greatest 64-bit number.
pub trait Value: Sized {
    /// Returns `None` if `text` is not of this type.
    fn read(row: &Setting, text: &str) -> Option<Self>;
}

impl<T> Key<T> {
    pub const fn name(self) -> &'static str {
        self.row.name
    }
}

impl<T: Value> Key<T> {
    /// Parses the value. This falls back to the default if another release stored text that this one cannot parse.
    pub(super) fn read(self, given: Option<&str>) -> T {
        given
            .and_then(|text| T::read(self.row, text))
            .or_else(|| T::read(self.row, self.row.default.unwrap_or_default()))
            .expect("every default in the table is of its key's type")
    }
}

impl<T> Clone for Key<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Key<T> {}

macro_rules! parsed {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn read(_: &Setting, text: &str) -> Option<Self> {
                text.parse().ok()
            }
        }
    )*};
}

parsed!(bool, i16, i32, i64, u32, u64, usize, f64, String);

impl Value for Duration {
    /// Takes the unit from the last word of the setting's name.
    fn read(row: &Setting, text: &str) -> Option<Self> {
        let millis = match row.name.rsplit('.').next()? {
            "ms" => 1,
            "seconds" => 1000,
            "minutes" => 60_000,
            _ => return None,
        };
        Some(Self::from_millis(text.parse::<u64>().ok()?.saturating_mul(millis)))
    }
}

impl Value for Vec<String> {
    fn read(_: &Setting, text: &str) -> Option<Self> {
        Some(items(text).map(str::to_owned).collect())
    }
}

impl<T: Value> Value for Option<T> {
    fn read(row: &Setting, text: &str) -> Option<Self> {
        let is_number = matches!(row.kind, super::Kind::Int(..) | super::Kind::Long(..));
        let is_unlimited = is_number && matches!(text.parse::<i64>(), Ok(..0 | i64::MAX));
        if text.is_empty() || is_unlimited { Some(None) } else { T::read(row, text).map(Some) }
    }
}
