//! Symbolic memory: what each range holds, without its bytes.

use std::ops::Range;

use smallvec::SmallVec;

use crate::gpu::{FillPattern, Tally};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    /// Never written, or damaged. It matches nothing.
    Junk,
    FillPattern(FillPattern),
    /// It holds addresses, which mean something only to the GPU that linked it.
    Chain {
        gpu: usize,
        nodes: u64,
        stride: u64,
    },
}

#[derive(Clone, Copy, Debug)]
struct Piece {
    start: u64,
    end: u64,
    data: Data,
    /// Where the data's own offset 0 lies. It wraps below 0.
    origin: u64,
}

/// Pieces that cover `0..bytes` in order.
#[derive(Clone, Debug, Default)]
pub struct Contents(SmallVec<Piece, 1>);

impl Contents {
    pub fn of(data: Data, bytes: u64) -> Self {
        let whole = Piece {
            start: 0,
            end: bytes,
            data,
            origin: 0,
        };
        Self([whole].into())
    }

    fn bytes(&self) -> u64 {
        self.0.last().map_or(0, |piece| piece.end)
    }

    /// Adds a range of `other` at the end.
    fn append(&mut self, other: &Self, range: Range<u64>) {
        let shift = self.bytes().wrapping_sub(range.start);
        let before = other.0.partition_point(|piece| piece.end <= range.start);
        for piece in &other.0[before..] {
            let (start, end) = (piece.start.max(range.start), piece.end.min(range.end));
            if start >= end {
                break;
            }
            let moved = Piece {
                start: start.wrapping_add(shift),
                end: end.wrapping_add(shift),
                data: piece.data,
                origin: piece.origin.wrapping_add(shift),
            };
            match self.0.last_mut() {
                Some(last) if (last.data, last.origin) == (moved.data, moved.origin) => {
                    last.end = moved.end;
                }
                _ => self.0.push(moved),
            }
        }
    }

    pub fn read(&self, offset: u64, bytes: u64) -> Self {
        let mut part = Self::default();
        part.append(self, offset..offset + bytes);
        part
    }

    pub fn write(&mut self, offset: u64, part: &Self) {
        let bytes = part.bytes();
        let first = self.0.partition_point(|piece| piece.end <= offset);
        // Most writes replace what one earlier write left.
        if let (Some(old), [new]) = (self.0.get_mut(first), &part.0[..])
            && (old.start, old.end) == (offset, offset + bytes)
        {
            (old.data, old.origin) = (new.data, new.origin.wrapping_add(offset));
            return;
        }
        let mut whole = Self(SmallVec::with_capacity(self.0.len() + part.0.len() + 1));
        whole.append(self, 0..offset);
        whole.append(part, 0..bytes);
        whole.append(self, offset + bytes..self.bytes());
        *self = whole;
    }

    /// Adds floats. Only like patterns at like offsets add up to a pattern.
    pub fn plus(&self, other: &Self) -> Self {
        let sum = |one: &Piece, other: &Piece| {
            let data = match (one.data, other.data) {
                (Data::FillPattern(a), Data::FillPattern(b))
                    if (a.seed, one.origin) == (b.seed, other.origin)
                        && a.summands.min(b.summands) > 0 =>
                {
                    let summands = a.summands.saturating_add(b.summands);
                    Data::FillPattern(FillPattern { summands, ..a })
                }
                _ => Data::Junk,
            };
            Piece {
                start: one.start.max(other.start),
                end: one.end.min(other.end),
                data,
                origin: one.origin,
            }
        };
        let pairs =
            (self.0.iter()).flat_map(|one| other.0.iter().map(move |other| sum(one, other)));
        Self(pairs.filter(|piece| piece.start < piece.end).collect())
    }

    /// Tallies the units of `unit` bytes that do not hold `data`, and the first wrong byte.
    pub fn compare(&self, data: Data, unit: u64) -> Tally {
        let mut tally = Tally::default();
        let mut counted = 0;
        for piece in &self.0 {
            if (piece.data, piece.origin) != (data, 0) {
                tally.first.get_or_insert(piece.start);
                let end = piece.end.div_ceil(unit);
                tally.count += end - (piece.start / unit).max(counted);
                counted = end;
            }
        }
        tally
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_copies_match_a_model_that_keeps_every_byte() {
        const BYTES: usize = 96;
        let data = |seed| Data::FillPattern(FillPattern { seed, summands: 0 });
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut contents = Contents::of(data(0), BYTES as u64);
            let mut model: Vec<_> = (0..BYTES).map(|offset| (0, offset)).collect();
            for _ in 0..rng.usize(..4) {
                let bytes = rng.usize(1..=BYTES);
                let [from, to] = [(); 2].map(|()| rng.usize(..=BYTES - bytes));
                if rng.bool() {
                    contents.write(to as u64, &contents.read(from as u64, bytes as u64));
                    model.copy_within(from..from + bytes, to);
                } else {
                    let seed = rng.u64(..2);
                    contents.write(to as u64, &Contents::of(data(seed), bytes as u64));
                    (0..bytes).for_each(|offset| model[to + offset] = (seed, offset));
                }
            }
            let wrong = |offset: usize| model[offset] != (0, offset);
            let units = (0..BYTES / 16).filter(|unit| (unit * 16..unit * 16 + 16).any(wrong));
            let first = (0..BYTES).find(|&offset| wrong(offset)).map(|at| at as u64);
            let tally = contents.compare(data(0), 16);
            assert_eq!((tally.count, tally.first), (units.count() as u64, first));
        }
    }
}
