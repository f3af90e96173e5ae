//! Splits input into lines. Every text that the command line reads is decoded here.

use std::io::{self, BufRead, Read};

use encoding_rs::{Decoder, DecoderResult, UTF_8};

/// Takes input in pieces of any size, and gives out its lines.
pub struct LineSplitter {
    /// `None` for binary input, in which only a line feed has a meaning.
    decoder: Option<Decoder>,
    max_line_bytes: usize,
    buffer: Vec<u8>,
    /// Where in the buffer the next line starts.
    start: usize,
    /// Up to where the buffer is known to hold no further line feed.
    searched: usize,
    /// The number of the next line, from 1.
    number: u64,
    /// Whether the text so far ends with a CR, to which an LF may still belong.
    after_cr: bool,
    input: Input,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("line {number}: {problem}")]
pub struct BadLine {
    pub number: u64,
    pub problem: Problem,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Problem {
    #[error("it is not text in UTF-8, or in UTF-16 with a byte-order mark")]
    NotText,
    #[error("it is longer than {0} bytes")]
    TooLong(usize),
}

#[derive(Clone, Copy, PartialEq)]
enum Input {
    Open,
    Ended,
    /// The bytes after those in the buffer are not text.
    Malformed,
}

impl LineSplitter {
    /// Creates a splitter for UTF-8, or for UTF-16 with a byte-order mark. The lines are UTF-8, without the mark. As
    /// for Kafka's console producer, a line ends with LF, CR LF or CR.
    pub fn text(max_line_bytes: usize) -> Self {
        Self { decoder: Some(UTF_8.new_decoder()), ..Self::binary(max_line_bytes) }
    }

    /// Creates a splitter whose lines keep every byte except their line feed.
    pub fn binary(max_line_bytes: usize) -> Self {
        Self {
            decoder: None,
            max_line_bytes,
            buffer: Vec::new(),
            start: 0,
            searched: 0,
            number: 1,
            after_cr: false,
            input: Input::Open,
        }
    }

    /// Returns whether it takes more input.
    pub fn is_open(&self) -> bool {
        self.input == Input::Open
    }

    /// Takes what one read returned. An empty piece ends the input.
    pub fn push(&mut self, piece: &[u8]) {
        self.buffer.drain(..self.start);
        self.searched -= self.start;
        self.start = 0;
        if piece.is_empty() {
            self.input = Input::Ended;
        }
        let Some(decoder) = &mut self.decoder else { return self.buffer.extend_from_slice(piece) };
        let held = self.buffer.len();
        let room = decoder.max_utf8_buffer_length_without_replacement(piece.len()).expect("a piece fits in memory");
        self.buffer.resize(held + room, 0);
        let (result, _, written) =
            decoder.decode_to_utf8_without_replacement(piece, &mut self.buffer[held..], piece.is_empty());
        self.buffer.truncate(held + written);
        if result != DecoderResult::InputEmpty {
            self.input = Input::Malformed;
        }
        if self.after_cr || self.buffer[held..].contains(&b'\r') {
            self.unify_line_ends(held);
        }
    }

    /// Returns the next line and its number. Returns `None` if that needs more input, or the input has ended.
    pub fn next_line(&mut self) -> Result<Option<(u64, &[u8])>, BadLine> {
        let number = self.number;
        let bad = |problem| Err(BadLine { number, problem });
        self.searched += (&self.buffer[self.searched..]).skip_until(b'\n').expect("reading memory cannot fail");
        let taken = &self.buffer[self.start..self.searched];
        let line = taken.strip_suffix(b"\n").unwrap_or(taken);
        if line.len() > self.max_line_bytes {
            return bad(Problem::TooLong(self.max_line_bytes));
        }
        if line.len() == taken.len() {
            match self.input {
                Input::Malformed => return bad(Problem::NotText),
                Input::Ended if !line.is_empty() => {}
                Input::Ended | Input::Open => return Ok(None),
            }
        }
        // Text never contains NUL. Binary data often does, and so does UTF-16 without its mark.
        if self.decoder.is_some() && line.contains(&0) {
            return bad(Problem::NotText);
        }
        self.start = self.searched;
        self.number += 1;
        Ok(Some((number, line)))
    }

    fn unify_line_ends(&mut self, from: usize) {
        for byte in self.buffer.split_off(from) {
            match byte {
                b'\n' if self.after_cr => {}
                b'\r' => self.buffer.push(b'\n'),
                _ => self.buffer.push(byte),
            }
            self.after_cr = byte == b'\r';
        }
    }
}

/// Reads a small text completely. Each of its lines then ends with a line feed, whether it had CR LF, CR or LF.
pub fn read_text(source: impl Read, max_bytes: usize) -> io::Result<String> {
    let mut bytes = Vec::new();
    if source.take(max_bytes as u64 + 1).read_to_end(&mut bytes)? > max_bytes {
        return Err(io::Error::other(format!("it is larger than {} MiB", max_bytes >> 20)));
    }
    let mut lines = LineSplitter::text(usize::MAX);
    lines.push(&bytes);
    if lines.is_open() {
        lines.push(&[]);
    }
    let mut text = String::new();
    while let Some((_, line)) = lines.next_line().map_err(io::Error::other)? {
        text.push_str(str::from_utf8(line).map_err(io::Error::other)?);
        text.push('\n');
    }
    Ok(text)
}

/// Reads the first line of a text, without waiting for the rest.
pub fn read_first_line(mut source: impl Read, max_bytes: usize) -> io::Result<String> {
    let mut lines = LineSplitter::text(max_bytes);
    let mut piece = [0; 4096];
    while lines.is_open() {
        let count = source.read(&mut piece)?;
        lines.push(&piece[..count]);
        if let Some((_, line)) = lines.next_line().map_err(io::Error::other)? {
            return String::from_utf8(line.to_vec()).map_err(io::Error::other);
        }
    }
    Ok(String::new())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the lines and then the error, which must be the same however the input is cut into pieces.
    fn split(new: fn(usize) -> LineSplitter, input: &[u8]) -> (Vec<Vec<u8>>, Option<BadLine>) {
        let in_pieces = |size| {
            let mut splitter = new(16);
            let mut lines = Vec::new();
            for piece in input.chunks(size).chain([&[][..]]) {
                splitter.push(piece);
                loop {
                    match splitter.next_line() {
                        Ok(Some((_, line))) => lines.push(line.to_vec()),
                        Ok(None) => break,
                        Err(error) => return (lines, Some(error)),
                    }
                }
            }
            (lines, None)
        };
        (2..=input.len()).for_each(|size| assert_eq!(in_pieces(size), in_pieces(1), "pieces of {size}"));
        in_pieces(1)
    }

    #[test]
    fn text_gives_the_same_lines_however_it_was_saved() {
        let expected = ["größe", "", "上 🙂\u{a0a}"].map(|line| line.as_bytes().to_vec()).to_vec();
        let windows = "\u{feff}größe\r\n\r\n上 🙂\u{a0a}\r\n";
        for saved in [
            "größe\n\n上 🙂\u{a0a}".into(),
            "größe\r\r上 🙂\u{a0a}\r".into(),
            windows.into(),
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            windows.encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<u8>>(),
        ] {
            assert_eq!(split(LineSplitter::text, &saved), (expected.clone(), None));
        }
    }

    #[test]
    fn what_is_not_text_is_refused_after_the_lines_before_it() {
        for input in [&b"a\ngr\xf6\xdfe\nb\n"[..], b"a\nb\0\n", b"a\n\xc3", b"\xff\xfea\0\n\0\0\xd8b\0"] {
            let error = BadLine { number: 2, problem: Problem::NotText };
            assert_eq!(split(LineSplitter::text, input), (vec![b"a".to_vec()], Some(error)), "{input:?}");
        }
        assert_eq!(split(LineSplitter::text, &[b'a'; 17]).1.unwrap().problem, Problem::TooLong(16));
    }

    #[test]
    fn binary_input_keeps_every_byte() {
        let lines = vec![b"\xff\xfe\0\r".to_vec(), Vec::new(), b"\x80".to_vec()];
        assert_eq!(split(LineSplitter::binary, b"\xff\xfe\0\r\n\n\x80"), (lines, None));
    }

    #[test]
    fn files_and_passwords_are_decoded_too() {
        assert_eq!(read_text(&b"\xef\xbb\xbf# a\rb=c\r\nd"[..], 100).unwrap(), "# a\nb=c\nd\n");
        assert_eq!(read_text(&b""[..], 100).unwrap(), "");
        assert_eq!(read_first_line(&b"\xff\xfep\0 \0\r\0\n\0x\0"[..], 100).unwrap(), "p ");
        assert_eq!(read_first_line(&b""[..], 100).unwrap(), "");
    }
}
