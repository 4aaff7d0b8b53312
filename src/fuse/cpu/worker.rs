//! One job: takes its rows through the passes of the code, a block at a time.

use std::ops::Range;

use super::code::{Pass, Reduction, Role, Spread};
use super::lanes::{identity, larger, reduce, reduced_exactly, spread};
use super::machine::{self, Place, TILES_AT_ONCE, tile_len};
use super::rows::{Block, Rows, Run};
use super::streams::{Reading, Values, Writing, gather};
use crate::cpu::{Real, to_cache_line};

/// Tiles that are added up lane by lane, before their sum joins a total in f64.
const SUMMED_TILES: usize = 32;

/// What all jobs share.
pub(super) struct Work<'a, A> {
    pub rows: &'a Rows,
    pub roles: &'a [Role],
    pub passes: Vec<Pass>,
    /// For each place, its value if it is a number.
    pub numbers: Vec<Option<f64>>,
    pub readings: Vec<Reading<'a, A>>,
    pub writings: Vec<Writing<'a>>,
}

/// Where the values of a place lie for the current block.
#[derive(Clone, Copy)]
struct Operand<A> {
    /// Its working room, a whole number of tiles.
    room: *mut A,
    room_len: usize,
    first: *mut A,
    /// From one row to the next.
    pitch: usize,
    /// Whether `first` points into a tensor, which has no spare values after a row.
    is_in_place: bool,
    /// False for a result, unless it is added to.
    is_read: bool,
    /// What the room holds, if that is a copy of one run of this width.
    copied: Option<(Run, usize)>,
    /// For a reduction, its result so far.
    total: f64,
}

struct Worker<'a, A> {
    work: &'a Work<'a, A>,
    operands: Vec<Operand<A>>,
    places: Vec<Place<A>>,
}

impl<A: Real> Work<'_, A> {
    /// How many values a job's working room has.
    pub fn room_len(&self) -> usize {
        self.roles.iter().map(|&role| self.room_of(role)).fold(A::LANES, usize::saturating_add)
    }

    /// From one row of a block to the next, in working room.
    fn pitch(&self) -> usize {
        let width = self.rows.tiling.width;
        if self.rows.is_flat { width } else { width.next_multiple_of(tile_len::<A>()) }
    }

    fn is_in_place(&self, role: Role) -> bool {
        match role {
            Role::Source(at) => !matches!(self.readings[at].values, Values::Copied(_)),
            Role::Result(at) => self.writings[at].is_in_place,
            _ => false,
        }
    }

    /// From one row to the next, if the interpreter goes along a tensor's own memory, and finds new values in each.
    pub fn stride_in_memory(&self, role: Role) -> Option<usize> {
        let offsets = match role {
            Role::Source(at) => &self.readings[at].offsets,
            Role::Result(at) => &self.writings[at].offsets,
            _ => return None,
        };
        Some(offsets.run(0, 1).stride).filter(|&stride| stride > 0 && self.is_in_place(role))
    }

    fn is_narrow(&self, role: Role) -> bool {
        match role {
            Role::Source(at) => !self.readings[at].is_wide,
            Role::Result(at) => !self.writings[at].is_wide,
            role => role == Role::PerRow,
        }
    }

    fn room_of(&self, role: Role) -> usize {
        let len = match role {
            _ if role.is_fixed(self.rows.is_flat) => TILES_AT_ONCE * tile_len::<A>(),
            _ if self.is_in_place(role) => 1,
            _ if self.is_narrow(role) => self.rows.per_block,
            // Whole vectors are read and written at the end of a flat block's last row.
            _ => self.rows.per_block * self.pitch() + A::LANES,
        };
        len.max(1).next_multiple_of(tile_len::<A>())
    }

    /// # Safety
    /// `rows` is one of the jobs of [`Rows::jobs`], and no other call has it.
    pub unsafe fn run(&self, mut rows: Range<usize>) {
        let mut memory = vec![A::default(); self.room_len()];
        let mut room = memory.as_mut_ptr().wrapping_add(to_cache_line(memory.as_ptr()));
        let mut worker = Worker { work: self, operands: Vec::new(), places: Vec::new() };
        for (place, &role) in self.roles.iter().enumerate() {
            let (room_len, is_in_place) = (self.room_of(role), self.is_in_place(role));
            let pitch = if self.is_narrow(role) { 1 } else { self.pitch() };
            let is_read =
                !matches!(role, Role::Result(at) if self.writings[at].piece_stride.is_none());
            let operand = Operand {
                room,
                room_len,
                first: room,
                pitch,
                is_in_place,
                is_read,
                copied: None,
                total: 0.0,
            };
            worker.operands.push(operand);
            worker.places.push(Place::fixed(room));
            if let Some(number) = self.numbers[place] {
                worker.room(place).fill(A::from_f64(number));
            }
            room = room.wrapping_add(room_len);
        }
        while !rows.is_empty() {
            let block = self.rows.block(rows.clone());
            // SAFETY: the caller's promise.
            unsafe { worker.run_block(block) };
            rows.start += block.rows;
        }
    }
}

impl<A: Real> Worker<'_, A> {
    fn room(&mut self, place: usize) -> &mut [A] {
        let Operand { room, room_len, .. } = self.operands[place];
        // SAFETY: the rooms lie side by side in the job's own memory, and this borrows the worker.
        unsafe { std::slice::from_raw_parts_mut(room, room_len) }
    }

    fn rooms(&mut self, one: usize, other: usize) -> [&mut [A]; 2] {
        assert_ne!(one, other);
        // SAFETY: as above.
        [one, other].map(|place| unsafe {
            std::slice::from_raw_parts_mut(self.operands[place].room, self.operands[place].room_len)
        })
    }

    /// # Safety
    /// No other thread has these rows, or others of their pieces.
    unsafe fn run_block(&mut self, block: Block) {
        let work = self.work;
        for place in 0..work.roles.len() {
            self.locate(place, block);
        }
        for pass in &work.passes {
            // SAFETY: `locate` has found each place's rows, and the caller vouches for those of the results.
            unsafe {
                match (pass.is_wide, work.rows.is_flat) {
                    (false, _) => self.sweep(pass, 0, 0..block.rows),
                    (true, true) => self.along_all_rows(pass, block),
                    (true, false) => {
                        (0..block.rows).for_each(|row| self.along_row(pass, row, block.width))
                    }
                }
            }
        }
        for (place, &role) in work.roles.iter().enumerate() {
            if let Role::Result(at) = role
                && !work.writings[at].is_in_place
            {
                let width = if work.writings[at].is_wide { block.width } else { 1 };
                let shape = [width, self.operands[place].pitch];
                // SAFETY: the caller's promise.
                unsafe { work.writings[at].scatter(block, shape, self.room(place)) };
            }
        }
    }

    /// Finds a block's rows in a tensor, or copies them.
    fn locate(&mut self, place: usize, block: Block) {
        let work = self.work;
        // Those in place are evenly spaced. This is how far they reach.
        let extent = |run: Run| (block.rows - 1) * run.stride + block.width;
        let (first, run) = match work.roles[place] {
            Role::Source(at) => {
                let Reading { values, offsets, is_wide } = &work.readings[at];
                let run = offsets.run(block.first, block.rows);
                match *values {
                    Values::InPlace(values) => {
                        (values[run.offset..][..extent(run)].as_ptr().cast_mut(), run)
                    }
                    Values::UnderResult(at) => {
                        (work.writings[at].output.in_place(run.offset, extent(run)), run)
                    }
                    Values::Copied(values) => {
                        let Operand { pitch, copied, .. } = self.operands[place];
                        let width = if *is_wide { block.width } else { 1 };
                        let whole = (run.rows == block.rows).then_some((run, width));
                        if whole.is_none() || whole != copied {
                            for (before, run) in offsets.runs(block) {
                                gather(
                                    values,
                                    run,
                                    [width, pitch],
                                    &mut self.room(place)[before * pitch..],
                                );
                            }
                        }
                        return self.operands[place].copied = whole;
                    }
                }
            }
            Role::Result(at) if work.writings[at].is_in_place => {
                let writing = &work.writings[at];
                let run = writing.offsets.run(block.first, block.rows);
                (writing.output.in_place(writing.start_of(block) + run.offset, extent(run)), run)
            }
            _ => return,
        };
        assert_eq!(run.rows, block.rows);
        (self.operands[place].first, self.operands[place].pitch) = (first, run.stride);
    }

    /// A wide pass over a flat block. Narrow values are written out along their rows first, and the terms of
    /// reductions are stored, and added up afterwards.
    ///
    /// # Safety
    /// As for [`sweep`](Self::sweep).
    unsafe fn along_all_rows(&mut self, pass: &Pass, Block { rows, width, .. }: Block) {
        for &Spread { place, from, .. } in &pass.spreads {
            let [values, room] = self.rooms(from, place);
            spread(&values[..rows], width, room);
        }
        // SAFETY: the caller's promise, and the rows of a flat block follow each other.
        unsafe { self.sweep(pass, 0, 0..rows * width) };
        for &Reduction { place, into, is_max } in &pass.reductions {
            let [terms, results] = self.rooms(place, into);
            reduce(terms, width, is_max, &mut results[..rows]);
        }
    }

    /// A wide pass over one row.
    ///
    /// # Safety
    /// As for [`sweep`](Self::sweep).
    unsafe fn along_row(&mut self, pass: &Pass, row: usize, width: usize) {
        let tile = tile_len::<A>();
        for &Spread { place, from, fills_tiles } in &pass.spreads {
            let [values, room] = self.rooms(from, place);
            if fills_tiles { room.fill(values[row]) } else { room[0] = values[row] }
        }
        if pass.reductions.is_empty() {
            // SAFETY: the caller's promise.
            return unsafe { self.sweep(pass, row, 0..width) };
        }
        // The lanes past the end of the row must not count, so its last values have a part of their own.
        let mut start = 0;
        while start < width {
            let left = width - start;
            let len = if left < tile { left } else { (left / tile).min(SUMMED_TILES) * tile };
            for &Reduction { place, is_max, .. } in &pass.reductions {
                self.room(place)[..A::LANES].fill(identity(is_max));
            }
            // SAFETY: the caller's promise.
            unsafe { self.sweep(pass, row, start..start + len) };
            for &Reduction { place, into, is_max } in &pass.reductions {
                let terms = self.room(place);
                let part =
                    reduced_exactly(&terms[..if len < tile { len } else { A::LANES }], is_max);
                let earlier = self.operands[place].total;
                let total = match (start, is_max) {
                    (0, _) => part,
                    (_, true) => larger(part, earlier),
                    (_, false) => part + earlier,
                };
                (self.room(into)[row], self.operands[place].total) = (A::from_f64(total), total);
            }
            start += len;
        }
    }

    /// Runs a pass over these columns of `row`.
    ///
    /// # Safety
    /// Each of its moving places has those values, and those of the results are this thread's to write.
    unsafe fn sweep(&mut self, pass: &Pass, row: usize, columns: Range<usize>) {
        let (tile, rest) = (tile_len::<A>(), columns.len() % tile_len::<A>());
        let at =
            |operand: Operand<A>, column| operand.first.wrapping_add(row * operand.pitch + column);
        if columns.len() >= tile {
            for &place in &pass.moving {
                self.places[place] = Place::moving(at(self.operands[place], columns.start));
            }
            // SAFETY: the caller's promise.
            unsafe { machine::run(&pass.instructions, &self.places, columns.len() - rest) };
        }
        if rest == 0 {
            return;
        }
        // A tensor has no spare values after a row, so less than a tile of it goes through the place's room.
        for &place in &pass.moving {
            let operand = self.operands[place];
            let first = at(operand, columns.end - rest);
            if operand.is_in_place && operand.is_read {
                // SAFETY: the caller's promise, and the room holds a tile.
                unsafe { operand.room.copy_from_nonoverlapping(first, rest) };
            }
            self.places[place] =
                Place::moving(if operand.is_in_place { operand.room } else { first });
        }
        // SAFETY: each place is now in a room, and those are whole tiles long.
        unsafe { machine::run(&pass.for_part_of_a_tile, &self.places, tile) };
        for &place in &pass.results {
            let operand = self.operands[place];
            if operand.is_in_place {
                // SAFETY: the caller's promise.
                unsafe {
                    at(operand, columns.end - rest).copy_from_nonoverlapping(operand.room, rest)
                };
            }
        }
    }
}
