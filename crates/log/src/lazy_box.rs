//! A box that is allocated when its value is first changed. A broker may hold 100,000 logs that leave most of their
//! state untouched.

use std::ops::{Deref, DerefMut};

/// A type whose default value can be shared, as long as nobody changes it.
pub(crate) trait SharedDefault: Default + 'static {
    fn shared_default() -> &'static Self;
}

/// Implements [`SharedDefault`].
macro_rules! shared_default {
    ($type:ty) => {
        impl $crate::lazy_box::SharedDefault for $type {
            fn shared_default() -> &'static Self {
                static DEFAULT: std::sync::LazyLock<$type> = std::sync::LazyLock::new(Default::default);
                &DEFAULT
            }
        }
    };
}
pub(crate) use shared_default;

/// Reads as `T::default()` until it is borrowed mutably.
#[derive(Clone, Debug, Default)]
pub(crate) struct LazyBox<T>(Option<Box<T>>);

impl<T> LazyBox<T> {
    /// Returns the value for a change that would leave the default as it is.
    #[inline]
    pub fn if_allocated(&mut self) -> Option<&mut T> {
        self.0.as_deref_mut()
    }
}

impl<T> From<T> for LazyBox<T> {
    fn from(value: T) -> Self {
        Self(Some(Box::new(value)))
    }
}

impl<T: SharedDefault> Deref for LazyBox<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_deref().unwrap_or_else(|| T::shared_default())
    }
}

impl<T: SharedDefault> DerefMut for LazyBox<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.0.get_or_insert_default()
    }
}
