//! `Display` helpers for reasons, events and error messages.

use std::fmt::{self, Display, Write};

use crate::NodeId;

/// Milliseconds, shown as "40 ms" or "3.0 s".
pub struct Seconds(pub u64);

/// A number and a noun, shown as "1 record" or "2 records".
pub struct Count(pub i64, pub &'static str);

/// Items with commas between them.
pub struct List<I>(pub I);

/// Broker ids with a conjunction, shown as "broker 1", "brokers 1, 2 and 3" or "broker 1 or 2".
pub struct Brokers<'a>(pub &'a [NodeId], pub &'static str);

/// User-supplied text, with control characters escaped so that it can neither break a line nor control a terminal.
pub struct Text<'a>(pub &'a str);

/// Like [`Text`], but truncated if it is longer than any valid topic name. Messages that quote a client's input use
/// this to bound their size.
pub struct Excerpt<'a>(pub &'a str);

impl Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            millis @ ..1000 => write!(f, "{millis} ms"),
            millis => write!(f, "{}.{} s", millis / 1000, millis % 1000 / 100),
        }
    }
}

impl Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.0, self.1, if self.0 == 1 { "" } else { "s" })
    }
}

impl<I: IntoIterator<Item: Display> + Clone> Display for List<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut items = self.0.clone().into_iter().enumerate();
        items.try_for_each(|(index, item)| write!(f, "{}{item}", if index == 0 { "" } else { ", " }))
    }
}

impl Display for Brokers<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(ids, conjunction) = *self;
        match ids {
            [] => write!(f, "no broker"),
            [only] => write!(f, "broker {only}"),
            [others @ .., last] => {
                let noun = if conjunction == "or" { "broker" } else { "brokers" };
                write!(f, "{noun} {} {conjunction} {last}", List(others))
            }
        }
    }
}

impl Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| if c.is_control() { c.escape_default().fmt(f) } else { f.write_char(c) })
    }
}

impl Display for Excerpt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LONGEST: usize = 255;
        let mut written = 0;
        for (place, c) in self.0.char_indices() {
            written += if c.is_control() { c.escape_default().len() } else { c.len_utf8() };
            if written > LONGEST {
                return write!(f, "{}...", Text(&self.0[..place]));
            }
        }
        Text(self.0).fmt(f)
    }
}
