//! The codecs that a batch's records may be compressed with, in the framings that Kafka clients use.

use std::cell::RefCell;
use std::fmt;
use std::io::{self, Read, Write};

use lz4_flex::frame::{BlockMode, BlockSize, FrameDecoder, FrameEncoder, FrameInfo};
use zstd::zstd_safe::{DCtx, ResetDirective};

/// How a batch's records are compressed. The discriminant is the id in the batch's attributes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Codec {
    #[default]
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecompressError {
    #[error("the records are not valid {codec} data: {cause}")]
    Malformed { codec: Codec, cause: String },
    #[error("the records take more than {limit} bytes when decompressed")]
    TooLarge { limit: usize },
}

impl Codec {
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    pub fn from_id(id: u8) -> Option<Self> {
        Self::ALL.get(usize::from(id)).copied()
    }

    /// Appends the compressed form of `input` to `output`.
    ///
    /// # Panics
    ///
    /// If the codec cannot get memory. Nothing else can fail when both ends are in memory.
    pub fn compress(self, input: &[u8], output: &mut Vec<u8>) {
        self.try_compress(input, output).expect("compressing in memory fails only for want of memory");
    }

    /// Decompresses `input`, giving up as soon as the result would be longer than `limit`.
    pub fn decompress(self, input: &[u8], limit: usize) -> Result<Vec<u8>, DecompressError> {
        let mut output = Vec::with_capacity(input.len().saturating_mul(4).min(limit));
        let fits = match self {
            Self::None => read_within(input, limit, &mut output),
            Self::Gzip => read_within(flate2::bufread::MultiGzDecoder::new(input), limit, &mut output),
            Self::Snappy => decompress_snappy(input, limit, &mut output),
            Self::Lz4 => decompress_lz4(input, limit, &mut output),
            Self::Zstd => ZSTD_DECODER.with_borrow_mut(|context| {
                context.reset(ResetDirective::SessionOnly).map_err(|_| io::Error::other("cannot reset the decoder"))?;
                read_within(zstd::Decoder::with_context(input, context), limit, &mut output)
            }),
        };
        match fits {
            Ok(true) => Ok(output),
            Ok(false) => Err(DecompressError::TooLarge { limit }),
            Err(error) => Err(DecompressError::Malformed { codec: self, cause: error.to_string() }),
        }
    }

    fn try_compress(self, input: &[u8], output: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::None => output.extend_from_slice(input),
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(output, flate2::Compression::default());
                encoder.write_all(input)?;
                encoder.finish()?;
            }
            Self::Snappy => compress_snappy(input, output)?,
            Self::Lz4 => {
                // The Java client reads independent blocks only.
                let frame = FrameInfo::new().block_mode(BlockMode::Independent).block_size(BlockSize::Max64KB);
                let mut encoder = FrameEncoder::with_frame_info(frame, output);
                encoder.write_all(input)?;
                encoder.finish()?;
            }
            Self::Zstd => output.extend_from_slice(&ZSTD_ENCODER.with_borrow_mut(|encoder| encoder.compress(input))?),
        }
        Ok(())
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Gzip => "gzip",
            Self::Snappy => "snappy",
            Self::Lz4 => "lz4",
            Self::Zstd => "zstd",
        })
    }
}

thread_local! {
    // Setting up a zstd context costs more than a small batch does.
    static ZSTD_DECODER: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
    static ZSTD_ENCODER: RefCell<zstd::bulk::Compressor<'static>> = RefCell::default();
}

/// The Java client's snappy framing: this mark, two version numbers, then blocks that each begin with their length.
const XERIAL_MARK: &[u8] = b"\x82SNAPPY\0";
const XERIAL_VERSIONS: [u8; 8] = [0, 0, 0, 1, 0, 0, 0, 1];
const XERIAL_BLOCK_BYTES: usize = 32 << 10;
/// Snappy's densest element turns three bytes into 64.
const SNAPPY_MAX_RATIO: usize = 22;

/// Returns whether everything fitted.
fn read_within(reader: impl Read, limit: usize, output: &mut Vec<u8>) -> io::Result<bool> {
    let room = limit.saturating_sub(output.len()) as u64;
    reader.take(room.saturating_add(1)).read_to_end(output)?;
    Ok(output.len() <= limit)
}

fn decompress_lz4(mut input: &[u8], limit: usize, output: &mut Vec<u8>) -> io::Result<bool> {
    let fits = read_within(FrameDecoder::new(&mut input), limit, output)?;
    // Clients disagree on what follows the first frame, so they would not see the same records.
    if fits && !input.is_empty() {
        return Err(io::Error::other("bytes follow the frame"));
    }
    Ok(fits)
}

fn compress_snappy(input: &[u8], output: &mut Vec<u8>) -> io::Result<()> {
    output.extend_from_slice(XERIAL_MARK);
    output.extend_from_slice(&XERIAL_VERSIONS);
    let mut encoder = snap::raw::Encoder::new();
    for block in input.chunks(XERIAL_BLOCK_BYTES) {
        let start = output.len() + 4;
        output.resize(start + snap::raw::max_compress_len(block.len()), 0);
        let length = encoder.compress(block, &mut output[start..])?;
        output[start - 4..start].copy_from_slice(&(length as u32).to_be_bytes());
        output.truncate(start + length);
    }
    Ok(())
}

fn decompress_snappy(input: &[u8], limit: usize, output: &mut Vec<u8>) -> io::Result<bool> {
    let Some(framed) = input.strip_prefix(XERIAL_MARK) else {
        return decompress_snappy_block(input, limit, output);
    };
    let cut_off = || io::Error::other("a block is cut off");
    let mut blocks = framed.get(XERIAL_VERSIONS.len()..).ok_or_else(cut_off)?;
    while !blocks.is_empty() {
        let (length, rest) = blocks.split_first_chunk().ok_or_else(cut_off)?;
        let (block, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize).ok_or_else(cut_off)?;
        if !decompress_snappy_block(block, limit, output)? {
            return Ok(false);
        }
        blocks = rest;
    }
    Ok(true)
}

fn decompress_snappy_block(block: &[u8], limit: usize, output: &mut Vec<u8>) -> io::Result<bool> {
    let (start, length) = (output.len(), snap::raw::decompress_len(block)?);
    if length > block.len().saturating_mul(SNAPPY_MAX_RATIO) {
        return Err(io::Error::other("a block declares more than it can hold"));
    }
    if length > limit - start {
        return Ok(false);
    }
    output.resize(start + length, 0);
    snap::raw::Decoder::new().decompress(block, &mut output[start..])?;
    Ok(true)
}
