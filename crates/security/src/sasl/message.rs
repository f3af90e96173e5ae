//! The pieces of SCRAM's messages, which are lists of `letter=value` with commas between them.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::secret::random;

/// Returns the values of the attributes that `text` begins with. Extensions may follow.
pub fn attributes<'a, const N: usize>(text: &'a str, names: [&str; N]) -> Option<[&'a str; N]> {
    let (mut parts, mut values) = (text.split(','), [""; N]);
    for (name, value) in names.into_iter().zip(&mut values) {
        *value = parts.next()?.strip_prefix(name)?.strip_prefix('=').filter(|value| !value.is_empty())?;
    }
    Some(values)
}

pub fn escape(name: &str) -> String {
    name.replace('=', "=3D").replace(',', "=2C")
}

pub fn unescape(text: &str) -> Option<String> {
    let name = text.replace("=2C", ",").replace("=3D", "=");
    (escape(&name) == text).then_some(name)
}

pub fn nonce() -> String {
    encode(random::<24>())
}

pub fn encode(bytes: impl AsRef<[u8]>) -> String {
    STANDARD.encode(bytes)
}

pub fn decode(text: &str) -> Option<Vec<u8>> {
    STANDARD.decode(text).ok()
}
