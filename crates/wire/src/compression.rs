//! The codecs that a batch's records may be compressed with, in the framings that Kafka clients use.

use std::cell::RefCell;
use std::fmt;
use std::io::{self, BufRead, Read, Write};

use lz4_flex::frame::{BlockMode, BlockSize, FrameDecoder, FrameEncoder, FrameInfo};
use zstd::zstd_safe::zstd_sys::ZSTD_ErrorCode;
use zstd::zstd_safe::{self, CParameter, DCtx};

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

/// A codec, and how hard it tries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compression {
    pub codec: Codec,
    /// `None` for the codec's default.
    level: Option<i32>,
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
        Compression { codec: self, level: None }.compress(input, output);
    }

    /// Decompresses `input`, giving up as soon as the result would be longer than `limit`.
    pub fn decompress(self, input: &[u8], limit: usize) -> Result<Vec<u8>, DecompressError> {
        let mut output = Vec::with_capacity(input.len().saturating_mul(LIKELY_RATIO).min(limit));
        self.decompress_into(input, limit, &mut output)?;
        output.shrink_to_fit();
        Ok(output)
    }

    /// Like [`decompress`](Self::decompress), but overwrites `output`. Besides `output`, only lz4 needs much memory: up
    /// to 16 MiB for its blocks.
    pub fn decompress_into(self, input: &[u8], limit: usize, output: &mut Vec<u8>) -> Result<(), DecompressError> {
        output.clear();
        let fits = match self {
            Self::None => copy_within(input, limit, output),
            Self::Gzip => read_within(flate2::bufread::MultiGzDecoder::new(input), limit, output),
            Self::Snappy => decompress_snappy(input, limit, output),
            Self::Lz4 => decompress_lz4(input, limit, output),
            Self::Zstd => decompress_zstd(input, limit, output),
        };
        match fits {
            Ok(true) => Ok(()),
            Ok(false) => Err(DecompressError::TooLarge { limit }),
            Err(error) => Err(DecompressError::Malformed { codec: self, cause: error.to_string() }),
        }
    }
}

impl Compression {
    /// Takes a level in Kafka's range for the codec. A codec without levels ignores it.
    pub fn new(codec: Codec, level: i32) -> Self {
        let is_default = match codec {
            Codec::None | Codec::Snappy => true,
            Codec::Gzip => matches!(level, -1 | 6),
            // As in Kafka, the default means the fast compressor, and every other level the thorough one.
            Codec::Lz4 => level == 9,
            Codec::Zstd => matches!(level, 0 | 3),
        };
        Self { codec, level: (!is_default).then_some(level) }
    }

    pub fn has_default_level(self) -> bool {
        self.level.is_none()
    }

    /// Like [`Codec::compress`], at this level.
    pub fn compress(self, input: &[u8], output: &mut Vec<u8>) {
        self.try_compress(input, output).expect("compressing in memory fails only for want of memory");
    }

    fn try_compress(self, input: &[u8], output: &mut Vec<u8>) -> io::Result<()> {
        match (self.codec, self.level) {
            (Codec::None, _) => output.extend_from_slice(input),
            (Codec::Gzip, level) => {
                let level = level.map(|level| flate2::Compression::new(level.unsigned_abs()));
                let mut encoder = flate2::write::GzEncoder::new(output, level.unwrap_or_default());
                encoder.write_all(input)?;
                encoder.finish()?;
            }
            (Codec::Snappy, _) => compress_snappy(input, output)?,
            // The Java client reads independent blocks only.
            (Codec::Lz4, None) => {
                let frame = FrameInfo::new().block_mode(BlockMode::Independent).block_size(BlockSize::Max64KB);
                let mut encoder = FrameEncoder::with_frame_info(frame, output);
                encoder.write_all(input)?;
                encoder.finish()?;
            }
            (Codec::Lz4, Some(level)) => {
                let mut encoder = lz4::EncoderBuilder::new()
                    .level(level.unsigned_abs())
                    .block_mode(lz4::BlockMode::Independent)
                    .block_size(lz4::BlockSize::Max64KB)
                    .block_checksum(lz4::liblz4::BlockChecksum::NoBlockChecksum)
                    .checksum(lz4::ContentChecksum::NoChecksum)
                    .build(output)?;
                encoder.write_all(input)?;
                encoder.finish().1?;
            }
            (Codec::Zstd, None) => {
                output.extend_from_slice(&ZSTD_ENCODER.with_borrow_mut(|encoder| encoder.compress(input))?);
            }
            // The tables of a high level are too large to keep for each thread.
            (Codec::Zstd, Some(level)) => {
                let mut encoder = zstd::bulk::Compressor::new(level)?;
                if level >= ZSTD_FIRST_ULTRA_LEVEL {
                    encoder.set_parameter(CParameter::WindowLog(ZSTD_ULTRA_WINDOW_LOG))?;
                }
                output.extend_from_slice(&encoder.compress(input)?);
            }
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
const LIKELY_RATIO: usize = 8;
const ZSTD_MARK: &[u8] = b"\x28\xb5\x2f\xfd";
/// The window descriptor for 128 MiB in a frame's header.
const ZSTD_MAX_WINDOW: u8 = 17 << 3;
/// These levels would take a window of up to 128 MiB, and tables of five times that. They get the 8 MiB of level 19.
const ZSTD_FIRST_ULTRA_LEVEL: i32 = 20;
const ZSTD_ULTRA_WINDOW_LOG: u32 = 23;
const ZSTD_SINGLE_SEGMENT: u8 = 0x20;
const ZSTD_OUTPUT_FULL: usize = (ZSTD_ErrorCode::ZSTD_error_dstSize_tooSmall as usize).wrapping_neg();

/// Returns whether everything fitted.
fn read_within(reader: impl Read, limit: usize, output: &mut Vec<u8>) -> io::Result<bool> {
    let room = limit.saturating_sub(output.len()) as u64;
    reader.take(room.saturating_add(1)).read_to_end(output)?;
    Ok(output.len() <= limit)
}

/// Like [`read_within`], for a reader with a buffer of its own.
fn copy_within(mut reader: impl BufRead, limit: usize, output: &mut Vec<u8>) -> io::Result<bool> {
    loop {
        match reader.fill_buf()? {
            [] => return Ok(true),
            piece if piece.len() > limit - output.len() => return Ok(false),
            piece => {
                let length = piece.len();
                output.extend_from_slice(piece);
                reader.consume(length);
            }
        }
    }
}

/// Decodes in one call, with `output` as the window. A stream would keep a second window, of a size that the input
/// chooses, in the context.
fn decompress_zstd(input: &[u8], limit: usize, output: &mut Vec<u8>) -> io::Result<bool> {
    let mut room = zstd_declared_size(input)?;
    while room <= limit {
        if room > output.capacity() {
            *output = Vec::with_capacity(room);
        }
        match ZSTD_DECODER.with_borrow_mut(|context| context.decompress(output, input)) {
            Ok(length) => return Ok(length <= limit),
            Err(ZSTD_OUTPUT_FULL) if output.capacity() >= limit => break,
            Err(ZSTD_OUTPUT_FULL) => room = output.capacity().max(1024).saturating_mul(LIKELY_RATIO).min(limit),
            Err(code) => return Err(zstd_error(code)),
        }
    }
    Ok(false)
}

/// Returns the sum of the sizes that the frames declare. A frame need not declare any.
fn zstd_declared_size(mut input: &[u8]) -> io::Result<usize> {
    let mut total = 0_usize;
    while !input.is_empty() {
        let frame = input.split_off(..zstd_safe::find_frame_compressed_size(input).map_err(zstd_error)?);
        let frame = frame.ok_or_else(|| io::Error::other("a frame is cut off"))?;
        // Consumers that decode the frame as a stream would refuse a larger window.
        if let Some(&[flags, window, ..]) = frame.strip_prefix(ZSTD_MARK)
            && flags & ZSTD_SINGLE_SEGMENT == 0
            && window > ZSTD_MAX_WINDOW
        {
            return Err(io::Error::other("a frame asks for a window of more than 128 MiB"));
        }
        let declared = zstd_safe::get_frame_content_size(frame).ok().flatten().unwrap_or(0);
        // The densest block turns four bytes into 128 KiB.
        if declared > (frame.len() as u64) << 15 {
            return Err(io::Error::other("a frame declares more than it can hold"));
        }
        total = total.saturating_add(declared.try_into().unwrap_or(usize::MAX));
    }
    Ok(total)
}

fn zstd_error(code: zstd_safe::ErrorCode) -> io::Error {
    io::Error::other(zstd_safe::get_error_name(code))
}

fn decompress_lz4(mut input: &[u8], limit: usize, output: &mut Vec<u8>) -> io::Result<bool> {
    let fits = copy_within(FrameDecoder::new(&mut input), limit, output)?;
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
    let start = output.len();
    let length = snap::raw::decompress_len(block)?;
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
