//! Derives salts for user names that have no stored credential. SCRAM reveals a name's salt and iterations to anybody,
//! so these must look like a stored user's: the same on every node and after every restart, of the same shape, and
//! unpredictable.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::{Credential, Hash};
use crate::Secret;

/// What a SCRAM challenge shows of a credential.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Salting {
    pub salt: Vec<u8>,
    pub iterations: u32,
}

/// How many stored credentials there are of each shape. Each client library draws its salts in its own way.
#[derive(Debug, Default)]
pub struct SaltShapes(BTreeMap<Shape, u32>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Shape {
    hash: Hash,
    iterations: u32,
    form: Form,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Form {
    /// A number of 130 bits in base 36, as Kafka's Java client draws it. Its length varies.
    Java,
    /// Characters of one of the [`ALPHABETS`], and then as many `=` as `padding` says.
    Text {
        alphabet: usize,
        length: usize,
        padding: usize,
    },
    Bytes {
        length: usize,
    },
}

const BASE_36: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyz";
/// A salt is taken to be drawn from the first of these that has all its characters.
const ALPHABETS: [&[u8]; 9] = [
    b"0123456789",
    b"0123456789abcdef",
    b"0123456789ABCDEF",
    b"abcdefghijklmnopqrstuvwxyz",
    BASE_36,
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ",
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ+/",
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-_",
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ !\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~",
];

/// Stands in for the cluster's key on a node that has not joined a cluster yet.
static PROCESS_KEY: LazyLock<Secret> = LazyLock::new(Secret::random);

impl SaltShapes {
    pub fn count<'a>(credentials: impl IntoIterator<Item = (Hash, &'a Credential)>) -> Self {
        let mut counts = BTreeMap::new();
        for (hash, credential) in credentials {
            let shape = Shape { hash, iterations: credential.iterations, form: Form::of(&credential.salt) };
            *counts.entry(shape).or_default() += 1;
        }
        Self(counts)
    }

    /// Derives the salt and iterations for a name. `cluster_key` is a secret that all nodes share.
    pub fn derive(&self, cluster_key: Option<&str>, user: &str, hash: Hash) -> Salting {
        let key = cluster_key.unwrap_or(PROCESS_KEY.expose());
        let seed = hash.sign(key.as_bytes(), user.as_bytes());
        // This is weighted rendezvous hashing. Names get the shapes in the same proportions as the stored users, and a
        // new user changes the shape of as few names as possible.
        let finish = |(shape, count): (&Shape, &u32)| {
            let draw = Hash::Sha256.sign(&seed, &shape.to_bytes());
            let uniform = f64::from(u32::from_be_bytes([draw[0], draw[1], draw[2], draw[3]])) / f64::from(u32::MAX);
            (-uniform.ln() / f64::from(*count), *shape)
        };
        let times = self.0.iter().filter(|(shape, _)| shape.hash == hash).map(finish);
        let shape = times.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(Shape::of_own_client(hash), |(_, shape)| shape);
        let blocks = (0_u32..).flat_map(|block| Hash::Sha512.sign(&seed, &block.to_be_bytes()));
        Salting { salt: shape.form.draw(blocks), iterations: shape.iterations }
    }
}

impl Shape {
    fn of_own_client(hash: Hash) -> Self {
        Self { hash, iterations: *Credential::ITERATIONS.start(), form: Form::Bytes { length: Credential::SALT_BYTES } }
    }

    /// Encodes the shape. The encoding must be the same in every release and on every machine, or an upgrade would
    /// change the derived salts.
    fn to_bytes(self) -> Vec<u8> {
        let form = match self.form {
            Form::Java => "java".to_owned(),
            Form::Text { alphabet, length, padding } => format!("text {alphabet} {length} {padding}"),
            Form::Bytes { length } => format!("bytes {length}"),
        };
        format!("{} {form}", self.iterations).into_bytes()
    }
}

impl Form {
    fn of(salt: &[u8]) -> Self {
        let padding = salt.iter().rev().take_while(|byte| **byte == b'=').count();
        let length = salt.len() - padding;
        let alphabet = ALPHABETS.iter().position(|all| salt[..length].iter().all(|byte| all.contains(byte)));
        match (alphabet, salt) {
            (None, _) => Self::Bytes { length: salt.len() },
            (Some(alphabet), [first, ..])
                if ALPHABETS[alphabet] == BASE_36
                    && matches!((length, padding, first), (23..=25, 0, _) | (26, 0, b'1')) =>
            {
                Self::Java
            }
            (Some(alphabet), _) => Self::Text { alphabet, length, padding },
        }
    }

    fn draw(self, random: impl Iterator<Item = u8>) -> Vec<u8> {
        match self {
            Self::Java => {
                let mut number: Vec<_> = random.take(17).collect();
                number[0] &= 0b11;
                in_base_36(number)
            }
            Self::Text { alphabet, length, padding } => {
                let alphabet = ALPHABETS[alphabet];
                // Bytes beyond the last whole multiple would favour the first characters.
                let even = random.map(usize::from).filter(|byte| *byte < 256 - 256 % alphabet.len());
                let text = even.map(|byte| alphabet[byte % alphabet.len()]).take(length);
                text.chain(std::iter::repeat_n(b'=', padding)).collect()
            }
            Self::Bytes { length } => random.take(length).collect(),
        }
    }
}

/// Converts a big-endian number to base 36.
fn in_base_36(mut number: Vec<u8>) -> Vec<u8> {
    let mut digits = Vec::new();
    while number.iter().any(|byte| *byte != 0) {
        let mut remainder = 0;
        for byte in &mut number {
            let dividend = remainder * 256 + usize::from(*byte);
            *byte = (dividend / 36) as u8;
            remainder = dividend % 36;
        }
        digits.push(BASE_36[remainder]);
    }
    digits.reverse();
    digits
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: Option<&str> = Some("the cluster's key");

    fn shapes(stored: &[(&[u8], u32)]) -> SaltShapes {
        let credential = |(salt, iterations): &(&[u8], u32)| {
            Credential::from_salted_password(Hash::Sha256, b"", salt.to_vec(), *iterations)
        };
        let credentials: Vec<_> = stored.iter().map(credential).collect();
        SaltShapes::count(credentials.iter().map(|credential| (Hash::Sha256, credential)))
    }

    fn derive_many(shapes: &SaltShapes) -> Vec<Salting> {
        (0..400).map(|number| shapes.derive(KEY, &format!("user-{number}"), Hash::Sha256)).collect()
    }

    #[test]
    fn a_salt_depends_on_the_key_the_name_and_the_hash_alone() {
        let salt = |key, user, hash| shapes(&[]).derive(key, user, hash).salt;
        let first = salt(KEY, "ann", Hash::Sha256);
        assert_eq!(first, salt(KEY, "ann", Hash::Sha256));
        for other in
            [salt(Some("another"), "ann", Hash::Sha256), salt(KEY, "bob", Hash::Sha256), salt(KEY, "ann", Hash::Sha512)]
        {
            assert_ne!(first, other);
        }
    }

    #[test]
    fn salts_look_like_the_stored_ones() {
        for salting in derive_many(&shapes(&[(&[200; 64], 8192)])) {
            assert_eq!((Form::of(&salting.salt), salting.iterations), (Form::Bytes { length: 64 }, 8192));
        }
        for salting in derive_many(&shapes(&[(b"00ff17c0ffee", 4096)])) {
            assert!(salting.salt.len() == 12 && salting.salt.iter().all(u8::is_ascii_hexdigit));
        }
        let java = derive_many(&shapes(&[(b"1hd6x0m2k9qzr4t7w1c8v5n3bj", 4096)]));
        assert!(java.iter().all(|salting| Form::of(&salting.salt) == Form::Java));
        // Two in five numbers of 130 bits have 26 digits.
        assert!((120..200).contains(&java.iter().filter(|salting| salting.salt.len() == 26).count()));
    }

    #[test]
    fn shapes_come_in_the_stored_proportions_and_a_new_user_changes_few() {
        let common = (&[200; 24][..], 4096);
        let rare = (&[200; 64][..], 8192);
        let before = derive_many(&shapes(&[common, common, common, rare]));
        assert!((70..130).contains(&before.iter().filter(|salting| salting.iterations == 8192).count()));
        let after = derive_many(&shapes(&[common, common, common, common, rare]));
        assert!(before.iter().zip(&after).filter(|(before, after)| before != after).count() < 40);
    }
}
