//! How the threads of a launch share a space, and all else that a kernel's code depends on.

use candle_core::DType;

use crate::cuda::pack_len;
use crate::fuse::launch::Launch;
use crate::fuse::space::{Tiling, is_wide};

pub(super) const WARP: usize = 32;
const USUAL_THREADS: usize = 256;
const MOST_THREADS: usize = 512;
/// The threads that are resident on one SM, at 64 registers each.
const THREADS_PER_MULTIPROCESSOR: usize = 1024;
/// So many waves of blocks leave no SM idle for long. A kernel that adds up its rows aims at one, for fewer partial sums.
const WAVES: usize = 16;
/// Each piece's partial sums go to memory. With fewer rows, those would add over a tenth to the traffic.
const FEWEST_SUMMED_ROWS: usize = 32;
/// So many teams may share such a piece, so that a few thousand rows still fill a GPU.
const MOST_SHARERS: usize = 4;

/// A *team* of threads takes the rows of one piece in turn. Each thread reads a *pack* of neighbouring values at once.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Form {
    pub is_double: bool,
    pub pack: usize,
    /// The threads of a team, a power of two.
    pub lanes: usize,
    /// The neighbouring teams of a block that take a piece's rows in turn and then join their sums. A power of two.
    pub sharers: usize,
    /// How many packs of a row each thread keeps in registers through all stages. For a row that is too long for
    /// that, it is `None`, and each stage reads the row again in a loop.
    pub held: Option<usize>,
    pub inner: usize,
    /// For each axis of the tiling, whether it is longer than 1.
    pub axes: Vec<bool>,
    pub sources: Vec<Stream>,
    pub results: Vec<Stream>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Stream {
    pub dtype: DType,
    pub is_wide: bool,
    /// For each axis of the tiling, whether its stride is not 0.
    pub moves: Vec<bool>,
    /// Whether the rows of a piece are added up.
    pub adds: bool,
}

impl Stream {
    fn new(dtype: DType, view: &[usize], strides: &[usize], adds: bool) -> Self {
        Self {
            dtype,
            is_wide: is_wide(view),
            moves: strides.iter().map(|&stride| stride > 0).collect(),
            adds,
        }
    }
}

impl Form {
    /// `offsets` says where each source starts in its storage.
    pub fn new(launch: &Launch, offsets: &[usize], multiprocessors: usize) -> (Self, Tiling) {
        let (space, is_double) = (launch.space, launch.dtype == DType::F64);
        let pack = pack_for(launch, offsets);
        let most_held = match (space.reduces, pack) {
            (true, 1) => {
                if is_double {
                    2
                } else {
                    8
                }
            }
            (true, _) => (if is_double { 4 } else { 16 }) / pack,
            (false, 1) => 4,
            // Fewer threads then share each sum.
            (false, _) if launch.program.stage_count() > 1 => 2,
            (false, _) => 1,
        };
        let sums_rows = launch.views().iter().any(|view| is_wide(view) && *view != space.dims);
        let most_lanes = if sums_rows { USUAL_THREADS / MOST_SHARERS } else { USUAL_THREADS };
        let width = match space.reduces {
            true => space.row_len(),
            false => space.row_len().min(most_lanes * most_held * pack),
        };
        let packs = width.div_ceil(pack);
        let lanes =
            packs.div_ceil(most_held).max(packs.min(WARP)).next_power_of_two().min(MOST_THREADS);
        let held = Some(packs.div_ceil(lanes).max(1)).filter(|&held| held <= most_held);

        let rows =
            space.outer_dims().iter().product::<usize>() * space.row_len().div_ceil(width.max(1));
        let teams = multiprocessors * THREADS_PER_MULTIPROCESSOR / lanes;
        let sharers =
            if held.is_some() { (USUAL_THREADS / lanes).clamp(1, MOST_SHARERS) } else { 1 };
        let summed_rows = (sharers * rows / teams).max(FEWEST_SUMMED_ROWS);
        let tiling =
            Tiling::new(space, &launch.views(), width, [rows / (WAVES * teams), summed_rows]);
        let sharers =
            if tiling.sums { sharers.min(1 << tiling.piece_len.max(1).ilog2()) } else { 1 };
        let sources = launch.sources.iter().map(|source| {
            Stream::new(source.tensor.dtype(), &source.view, &tiling.strides(&source.view), false)
        });
        let results = launch.targets.iter().map(|target| {
            let destination = tiling.destination(&target.view);
            Stream::new(
                launch.written_dtype(target, &destination),
                &target.view,
                &destination.strides,
                destination.adds,
            )
        });
        let (sources, results) = (sources.collect(), results.collect());
        let axes = tiling.axes.iter().map(|&len| len > 1).collect();
        let inner = tiling.inner;
        (Self { is_double, pack, lanes, sharers, held, inner, axes, sources, results }, tiling)
    }

    pub fn threads(&self) -> usize {
        self.lanes.max(USUAL_THREADS)
    }

    pub fn pieces_per_block(&self) -> usize {
        self.threads() / (self.lanes * self.sharers)
    }
}

/// The values in 16 bytes of the narrowest wide tensor, or 1 if some pack would be misaligned.
fn pack_for(launch: &Launch, offsets: &[usize]) -> usize {
    let sources = launch.sources.iter().zip(offsets).filter(|(source, _)| is_wide(&source.view));
    let results =
        launch.targets.iter().filter(|target| is_wide(&target.view)).map(|target| target.dtype);
    let dtypes = sources.clone().map(|(source, _)| source.tensor.dtype()).chain(results);
    let pack = dtypes.map(pack_len).max().unwrap_or(1);
    let mut sizes = sources.map(|(_, &offset)| offset).chain([launch.space.row_len()]);
    if sizes.all(|size| size.is_multiple_of(pack)) { pack } else { 1 }
}
