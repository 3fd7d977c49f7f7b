//! Joins the lines that a terminal folded at its width.
//!
//! The width is taken only from a line that is known to be torn, so other logs stay as they are.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;

use super::lines::{pattern, unwrap};
use super::nvbandwidth::columns_in_header;
use crate::data::product;

/// The lines in which a fold is looked for. Every program's header is long enough to show one.
const SEARCHED_LINES: usize = 2000;
/// No terminal is narrower, or wider.
const WIDTHS: std::ops::RangeInclusive<usize> = 40..=400;

pub(super) fn unfolded(text: &str) -> Cow<'_, str> {
    let Some(width) = width(text) else {
        return text.into();
    };
    let mut joined = String::with_capacity(text.len());
    let mut lines = text.lines().peekable();
    while let Some(line) = lines.next() {
        joined.push_str(line);
        let next = lines.peek().filter(|next| !starts_line(next));
        joined.push_str(match next {
            Some(_) if line.len() == width => "",
            // Spaces at a fold may have been dropped.
            Some(next) if line.len() < width => glue(line, next).unwrap_or("\n"),
            _ => "\n",
        });
    }
    joined.into()
}

fn width(text: &str) -> Option<usize> {
    let lines = Vec::from_iter(text.lines().take(SEARCHED_LINES));
    let is_torn = |&[line, next]: &[&str; 2]| {
        WIDTHS.contains(&line.len()) && !starts_line(next) && glue(line, next).is_some()
    };
    let torn = lines.array_windows().position(is_torn)?;
    // Its own end may have been spaces, but not that of all the lines that follow it.
    let near = lines.iter().skip(torn).take(8).map(|line| line.len());
    let least = lines.get(torn)?.len();
    near.filter(|length| (least..least + 32).contains(length))
        .max()
}

/// What goes between two lines that are known to be the parts of one.
fn glue(line: &str, next: &str) -> Option<&'static str> {
    static WHOLE: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"(?x) nThread \ .* \ validation: \ [0-9]
            | out-of-place \ + in-place
            | busbw \ .* \ busbw \ + (\#wrong | error)
            | \ via \ NET/ .* /GDRDMA
            | \ :\ (Not\ Active | Enabled | Disabled | GPU- [0-9a-f-]{36})",
        )
    });
    if line.len() + next.len() > 2 * WIDTHS.end() {
        return None;
    }
    let is_model = |line: &str| (line.rsplit_once("] ")).is_some_and(|it| product(it.1).is_some());
    let columns = |line: &str| columns_in_header(unwrap(line).1).unwrap_or(0);
    // Two ranks' lines that lost their `#` also end in a model.
    let may_be_rank =
        line.contains(" Rank ") && !next.contains("Rank ") && next.contains(char::is_alphanumeric);
    let is_whole = |joined: String| {
        WHOLE.is_match(&joined) && !WHOLE.is_match(line) && !WHOLE.is_match(next)
            || may_be_rank && is_model(&joined)
            || columns(&joined) > columns(line).max(2)
    };
    (["", " "].into_iter()).find(|glue| is_whole([line, glue, next].concat()))
}

/// Whether a line starts as no second part does. The one before it then had just the full width.
fn starts_line(line: &str) -> bool {
    static START: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"(?x-u) ^ ( $ | \#$ | \#\  | \[ [\d,]+ \] [<\ ] | \ * \d+ \ + \d+ \ + [a-z]
            | [a-zA-Z] [\w.-]* : \d+ : \d+ \ \[ | SUM \  | Running \  | Device \ \d
            | \d{4}-\d\d-\d\dT )",
        )
    });
    START.is_match(line) || START.is_match(unwrap(line).1)
}
