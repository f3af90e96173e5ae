//! What the fuzz targets share.

use fastrand::Rng;

/// Valid inputs and the words of a format. A target brings its own, so it needs no corpus or dictionary on disk.
pub struct Hints {
    pub seeds: Vec<Vec<u8>>,
    pub words: Vec<Vec<u8>>,
}

impl Hints {
    pub fn new(seeds: impl IntoIterator<Item: AsRef<[u8]>>, words: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        Self {
            seeds: seeds.into_iter().map(|seed| seed.as_ref().to_vec()).collect(),
            words: words.into_iter().map(|word| word.as_ref().to_vec()).collect(),
        }
    }

    /// A mutator for libFuzzer. Now and then it starts over from a seed, or puts in a word.
    pub fn mutate(&self, data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
        let mut random = Rng::with_seed(seed.into());
        let mutated = match random.u8(..32) {
            0 => random.choice(&self.seeds).cloned(),
            1..8 => random.choice(&self.words).map(|word| {
                let start = random.usize(..=size);
                let end = size.min(start + [0, word.len(), random.usize(..16)][random.usize(..3)]);
                [&data[..start], word, &data[end..size]].concat()
            }),
            _ => None,
        };
        match mutated.filter(|mutated| mutated.len() <= max_size) {
            Some(mutated) => {
                data[..mutated.len()].copy_from_slice(&mutated);
                mutated.len()
            }
            None => libfuzzer_sys::fuzzer_mutate(data, size, max_size),
        }
    }
}

/// Gives a target its [`Hints`].
#[macro_export]
macro_rules! hints {
    ($hints:expr) => {
        libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
            static HINTS: std::sync::LazyLock<$crate::Hints> = std::sync::LazyLock::new(|| $hints);
            HINTS.mutate(data, size, max_size, seed)
        });
    };
}

/// Runs `work`, and fails if it holds more than `limit` bytes at any time.
pub fn within<T>(limit: usize, work: impl FnOnce() -> T) -> T {
    let (mut work, mut result) = (Some(work), None);
    let peak = allocation_counter::measure(|| result = work.take().map(|work| work())).bytes_max;
    assert!(peak <= limit as u64, "took {peak} bytes, and may take {limit}");
    result.unwrap()
}

/// Fails unless a message is safe to print as one line.
pub fn assert_one_line(message: &str) {
    assert!(!message.is_empty() && !message.contains(char::is_control), "{message:?}");
}

/// In memory where there is such a place.
pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

/// Sets the checksum of the batch that `batch` is to match its contents.
pub fn reseal(batch: &mut [u8]) {
    use highwater_wire::batch::CRC_START;
    let crc = crc32c::crc32c(&batch[CRC_START..]);
    batch[CRC_START - 4..CRC_START].copy_from_slice(&crc.to_be_bytes());
}
