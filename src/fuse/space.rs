//! The elements that a kernel goes over, and how it cuts them up.

/// The shape that a kernel's tensors broadcast to, in as few axes as tell them apart. The last is the row.
#[derive(Clone, Debug)]
pub(super) struct Space {
    pub dims: Vec<usize>,
    /// For each axis, one of the dimensions that it stands for, counted from the last.
    origins: Vec<usize>,
    /// Whether the formula reduces its rows, which may then not be cut.
    pub reduces: bool,
}

/// The size of a dimension that is counted from the last, or 1 if there is none.
pub(super) fn size_from_end(dims: &[usize], from_end: usize) -> usize {
    dims.len().checked_sub(from_end + 1).map_or(1, |dim| dims[dim])
}

/// The shape that all of `shapes` broadcast to, as in NumPy.
pub(super) fn broadcast(shapes: &[&[usize]]) -> Option<Vec<usize>> {
    let rank = shapes.iter().map(|dims| dims.len()).max().unwrap_or(0);
    let mut joint = vec![1; rank];
    for dims in shapes {
        for (joint, &size) in joint.iter_mut().rev().zip(dims.iter().rev()) {
            if *joint == 1 {
                *joint = size;
            } else if size != 1 && size != *joint {
                return None;
            }
        }
    }
    Some(joint)
}

impl Space {
    /// For tensors of these shapes, which broadcast. The geometry depends on nothing else, so strides change no bit.
    pub fn new(shapes: &[&[usize]], has_reductions: bool) -> Self {
        let whole = broadcast(shapes).expect("the op has checked its shapes");
        let reduces = has_reductions && size_from_end(&whole, 0) != 1;
        let (mut dims, mut origins) = (Vec::<usize>::new(), Vec::new());
        for (from_end, &size) in whole.iter().rev().enumerate().filter(|(_, size)| **size != 1) {
            let is_alike = |&inner: &usize| {
                let repeats = |dims, from_end| size_from_end(dims, from_end) == 1;
                shapes.iter().all(|dims| repeats(dims, inner) == repeats(dims, from_end))
            };
            match dims.last_mut() {
                Some(inner)
                    if origins.last().is_some_and(is_alike) && !(reduces && origins == [0]) =>
                {
                    *inner *= size
                }
                _ => {
                    dims.push(size);
                    origins.push(from_end);
                }
            }
        }
        if dims.is_empty() {
            (dims, origins) = (vec![1], vec![0]);
        }
        dims.reverse();
        origins.reverse();
        Self { dims, origins, reduces }
    }

    pub fn row_len(&self) -> usize {
        self.dims[self.dims.len() - 1]
    }

    pub fn outer_dims(&self) -> &[usize] {
        &self.dims[..self.dims.len() - 1]
    }

    /// The shape of a tensor in these axes.
    pub fn view(&self, dims: &[usize]) -> Vec<usize> {
        let axes = self.dims.iter().zip(&self.origins);
        axes.map(|(&len, &origin)| if size_from_end(dims, origin) == 1 { 1 } else { len }).collect()
    }
}

/// Whether a tensor with this view varies along a row.
pub(super) fn is_wide(view: &[usize]) -> bool {
    view[view.len() - 1] != 1
}

/// How a device shares out a space. A row that is not reduced may be cut into *chunks*, each of which then counts
/// as a row. A worker takes consecutive rows along one axis, a *piece* of it, and adds up there the gradients of
/// inputs that repeat along it. Whatever else has to be summed is written out, and added up afterwards.
pub(super) struct Tiling {
    /// The outer axes of the space, and then the chunks of a row.
    pub axes: Vec<usize>,
    /// The length of a chunk. The last may be shorter.
    pub width: usize,
    /// The axis that is cut into pieces.
    pub inner: usize,
    pub piece_len: usize,
    /// Whether some result is summed along that axis.
    pub sums: bool,
    row_len: usize,
}

/// More terms in a row would cost a sum in f32 its accuracy.
const LONGEST_SUM: usize = 64;

/// Where a kernel writes one result.
pub(super) struct Destination {
    /// In the axes of the space. They are the result's own, unless it is still to be summed.
    pub dims: Vec<usize>,
    /// Whether the rows of a piece are added up.
    pub adds: bool,
    /// For each axis of the tiling. If it adds, that of the inner axis counts pieces.
    pub strides: Vec<usize>,
}

impl Tiling {
    /// `results` are views. A piece has about the first of `piece_lens` rows, or the second if they are added up.
    pub fn new(space: &Space, results: &[&[usize]], width: usize, piece_lens: [usize; 2]) -> Self {
        let (outer, row_len) = (space.outer_dims(), space.row_len());
        let axes = [outer, &[row_len.div_ceil(width.max(1)).max(1)]].concat();
        // The share of the space that is written out for sums, if they run along this axis.
        let written = |axis: usize| -> f64 {
            let summed = results.iter().filter(|view| is_wide(view) && **view != space.dims);
            let share =
                |view: &&[usize]| if view[axis] == 1 { outer[axis].min(LONGEST_SUM) } else { 1 };
            summed.map(|view| 1.0 / share(view) as f64).sum()
        };
        let summing = (0..outer.len()).rev().min_by(|&a, &b| written(a).total_cmp(&written(b)));
        let summing = summing.filter(|&axis| written(axis) > 0.0);
        let inner = summing.or(axes.iter().rposition(|&len| len > 1)).unwrap_or(0);
        let most = if summing.is_some() {
            piece_lens[1].clamp(8, LONGEST_SUM)
        } else {
            piece_lens[0].max(1)
        };
        let piece_len = crate::cpu::even_part(axes[inner], most);
        Self { axes, width, inner, piece_len, sums: summing.is_some(), row_len }
    }

    pub fn chunks(&self) -> usize {
        self.axes[self.axes.len() - 1]
    }

    pub fn pieces(&self) -> usize {
        self.axes[self.inner].div_ceil(self.piece_len)
    }

    /// The number of pieces in all.
    pub fn piece_count(&self) -> usize {
        self.axes.iter().product::<usize>() / self.axes[self.inner] * self.pieces()
    }

    /// For each axis, how far a step along it goes in the row-major order of a tensor with this view.
    pub fn strides(&self, view: &[usize]) -> Vec<usize> {
        let mut strides = dense_strides(view);
        strides[view.len() - 1] *= self.width;
        strides
    }

    pub fn destination(&self, view: &[usize]) -> Destination {
        let mut dims = self.axes.clone();
        if !is_wide(view) {
            return Destination { strides: dense_strides(&dims), dims, adds: false };
        }
        let adds = self.sums && view[self.inner] == 1;
        if adds {
            dims[self.inner] = self.pieces();
        }
        dims[view.len() - 1] = self.row_len;
        Destination { strides: self.strides(&dims), dims, adds }
    }
}

/// Row-major strides, with 0 for a dimension of size 1.
fn dense_strides(dims: &[usize]) -> Vec<usize> {
    let stride = |dim: usize| if dims[dim] == 1 { 0 } else { dims[dim + 1..].iter().product() };
    (0..dims.len()).map(stride).collect()
}
