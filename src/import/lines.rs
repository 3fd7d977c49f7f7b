//! Turns pasted text back into the lines that a program printed.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;

/// Compiles a pattern that is part of this program.
#[expect(clippy::expect_used, reason = "the tests use every pattern")]
pub(super) fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a valid pattern")
}

/// Text with nothing that a terminal would act on or hide. Every kind of blank becomes a space.
pub(super) fn cleaned(text: &str) -> String {
    let hidden = |c: &char| {
        c.is_control()
            || matches!(c, '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}')
            || matches!(c, '\u{2066}'..='\u{2069}' | '\u{feff}' | '\u{fffd}')
    };
    let mut kept = String::with_capacity(text.len());
    for piece in anstream::adapter::strip_str(text) {
        if is_plain(piece) {
            kept.push_str(piece);
        } else {
            let spaced = (piece.chars()).map(|c| if c.is_whitespace() { ' ' } else { c });
            kept.extend(spaced.filter(|c| !hidden(c)));
        }
    }
    kept
}

/// Looks at every byte, with no early exit, so that the compiler can test many at once.
pub(super) fn all_bytes(text: impl AsRef<[u8]>, test: impl Fn(u8) -> bool) -> bool {
    (text.as_ref().iter()).fold(true, |all, &byte| all & test(byte))
}

fn is_plain_byte(byte: u8) -> bool {
    (b' '..=b'~').contains(&byte)
}

/// Whether text is all printable ASCII.
pub fn is_plain(text: &str) -> bool {
    all_bytes(text, is_plain_byte)
}

/// How many bytes at the start of text are printable ASCII.
fn plain_length(text: &str) -> usize {
    let blocks = text.as_bytes().as_chunks::<16>().0.iter();
    let whole = 16
        * blocks
            .take_while(|block| all_bytes(block, is_plain_byte))
            .count();
    whole
        + text
            .bytes()
            .skip(whole)
            .take_while(|&byte| is_plain_byte(byte))
            .count()
}

/// The cleaned lines that are not blank, each with its number.
pub(super) fn lines(text: &str) -> impl Iterator<Item = (usize, Cow<'_, str>)> {
    let (mut rest, mut number) = (text, 1);
    std::iter::from_fn(move || {
        let start = rest.bytes().position(|byte| {
            number += usize::from(byte == b'\n');
            !byte.is_ascii_whitespace()
        })?;
        rest = &rest[start..];
        let plain = plain_length(rest);
        let other = rest
            .bytes()
            .skip(plain)
            .take_while(|byte| !matches!(byte, b'\n' | b'\r'))
            .count();
        let line;
        (line, rest) = rest.split_at(plain + other);
        let line = if other == 0 {
            line.into()
        } else {
            cleaned(line).into()
        };
        Some((number, unescaped(line)))
    })
}

/// Undoes the escapes of Markdown and HTML, which a log gets on its way through a page.
fn unescaped(line: Cow<'_, str>) -> Cow<'_, str> {
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\\[\\_#\[\]]|&(lt|gt|nbsp);"));
    if all_bytes(&*line, |byte| !matches!(byte, b'\\' | b'&')) {
        return line;
    }
    let plain = |found: &regex::Captures| match &found[0] {
        r"\_" => "_",
        r"\#" => "#",
        r"\[" => "[",
        r"\]" => "]",
        "&lt;" => "<",
        "&gt;" => ">",
        "&nbsp;" => " ",
        // A backslash in JSON, which escapes nothing after it.
        _ => r"\\",
    };
    ESCAPE.replace_all(&line, plain).into_owned().into()
}

/// Splits off quote marks, times and a launcher's prefixes. The label is the first of those
/// prefixes: a rank or a host, which tells the output of several processes apart.
pub(super) fn unwrap(line: &str) -> (&str, &str) {
    unwrap_while(line, |_, _| true)
}

/// Like `unwrap` for a line of the process with this label, whose own words may look like a prefix.
pub(super) fn without_label<'a>(line: &'a str, label: &str) -> &'a str {
    unwrap_while(line, |earlier, prefix| {
        earlier.is_empty() && prefix == label
    })
    .1
}

fn unwrap_while(line: &str, is_prefix: impl Fn(&str, &str) -> bool) -> (&str, &str) {
    let (mut label, mut rest) = ("", line.trim_ascii_end().trim_end_matches('`'));
    loop {
        rest = rest.trim_start_matches([' ', '>', '`']);
        // Most lines lack the signs of a time or a prefix.
        if all_bytes(rest, |byte| !matches!(byte, b':' | b'[' | b'|')) {
            return (label, rest);
        } else if let Some(after) = after_time(rest) {
            let (host, after) = split_journal(after).unwrap_or(("", after));
            label = if label.is_empty() { host } else { label };
            rest = after;
        } else if let Some((prefix, after)) = split_prefix(rest).filter(|it| is_prefix(label, it.0))
        {
            label = if label.is_empty() { prefix } else { label };
            rest = after;
        } else {
            return (label, rest);
        }
    }
}

/// Whether a label is the name of a host or a container, not the number of a rank.
pub(super) fn is_host(label: &str) -> bool {
    label.starts_with(char::is_alphabetic)
}

/// What follows `2025-01-31T12:00:00.5Z`, `[12:00:00]`, `Jan 31 12:00:00` and the like.
fn after_time(line: &str) -> Option<&str> {
    static TIME: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"(?-u)^\[?(\d{4}-\d\d-\d\d[T ]|[A-Z][a-z]{2} [ \d]\d )?\d\d:\d\d:\d\d([.,]\d+)?(Z|[+-]\d\d:?\d\d)?\]?:?( |$)",
        )
    });
    let has_colon = line.len() >= 8 && line.bytes().take(16).any(|byte| byte == b':');
    line.get(has_colon.then(|| TIME.find(line))??.end()..)
}

/// Splits the `node01 unit[123]: ` that follows the time in a system log into host and rest.
fn split_journal(line: &str) -> Option<(&str, &str)> {
    let (host, rest) = line.split_once(' ')?;
    let (unit, rest) = rest.split_once(' ').unwrap_or((rest, ""));
    let (name, process) = unit.strip_suffix("]:")?.split_once('[')?;
    (!name.is_empty() && process.parse::<u32>().is_ok()).then_some((host, rest))
}

/// Splits `[1,0]<stdout>:`, `[3] `, `[pod/a/b] `, `3: `, `node01: ` or `job-1 | ` from the rest.
fn split_prefix(line: &str) -> Option<(&str, &str)> {
    let in_name = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let bracketed = line.strip_prefix('[');
    let in_label = |byte| in_name(byte) || (bracketed.is_some() && b",/:@".contains(&byte));
    let start = bracketed.unwrap_or(line);
    let (label, rest) = start.split_at(start.bytes().position(|byte| !in_label(byte))?);
    let rest = if bracketed.is_some() {
        let rest = rest.strip_prefix(']')?;
        let channel = ["<stdout>", "<stderr>"]
            .iter()
            .find_map(|tag| rest.strip_prefix(tag));
        channel.unwrap_or(rest).trim_prefix(':')
    } else {
        let after_colon = rest.strip_prefix(':');
        (after_colon.filter(|rest| rest.is_empty() || rest.starts_with(' ')))
            .or_else(|| rest.trim_ascii_start().strip_prefix("| "))?
    };
    #[rustfmt::skip]
    let own_words = [
        "Waived", "Error", "ERROR", "NVML_ERROR", "NOTE", "Devices", "Device", "State", "Rate", "LMC",
        "GID", "NVML", "NVRM", "Legend", "Verdict", "SIMULATED", "state", "rate", "link_layer",
        "Running", "Command",
    ];
    let own = own_words.contains(&label)
        || ["CUDA_", "cudaE", "NIC"]
            .iter()
            .any(|start| label.starts_with(start));
    (!own && !label.is_empty()).then_some((label, rest))
}

/// A launcher that labels each write, not each line, repeats its prefix within a row.
pub(super) fn without_inner_prefixes<'a>(whole: &str, line: &'a str) -> Cow<'a, str> {
    let prefix = whole.split_once(line).map_or("", |it| it.0.trim_ascii());
    match !prefix.is_empty() && line.contains(prefix) {
        true => line.replace(&format!("{prefix} "), " ").into(),
        false => line.into(),
    }
}

/// Whether a line stands for lines that were left out.
pub(super) fn is_ellipsis(line: &str) -> bool {
    line.len() < 40
        && !line.starts_with(|c: char| c.is_ascii_digit())
        && (line.contains("...") || line.contains('…') || line.contains("snip"))
}

/// The word after `key`.
pub(super) fn word_after<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split_once(key)?.1.split_ascii_whitespace().next()
}

/// The start of a line that a message quotes.
pub(super) fn excerpt(line: &str) -> String {
    match line.split_at(line.floor_char_boundary(240)) {
        (whole, "") => whole.to_owned(),
        (start, _) => format!("{start}..."),
    }
}
