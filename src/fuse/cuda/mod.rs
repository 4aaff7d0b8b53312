//! Runs a program on CUDA, as PTX that is written here and compiled by the driver. That needs no toolkit.

mod form;
mod kernel;
mod ptx;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use candle_core::{DType, Result, Storage, Tensor};
use form::Form;
use ptx::Parameter;

use super::compose;
use super::launch::Launch;
use super::program::Program;
use super::recent::Recent;
use super::space::Destination;
use crate::cuda::{Args, Gpu, Grid};
use crate::primitives::untracked;

/// The kernels count pieces, and the columns of a row, in 32 bits.
const MOST_COUNTED: usize = 2_000_000_000;
/// Their 8 bytes each must fit the 4 KiB of a kernel's arguments.
const MOST_PARAMETERS: usize = 512;

/// The kernels that have been written for one program.
#[derive(Debug, Default)]
pub(super) struct Modules(Recent<Form, Module>);

#[derive(Debug)]
struct Module {
    /// Candle keeps one module of each name, so this is a hash of the text.
    name: String,
    text: String,
    parameters: Vec<Parameter>,
}

impl Module {
    fn new(program: &Program, form: &Form) -> Self {
        let (text, parameters) = kernel::write(program, form);
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&text);
        Self { name: format!("candle-fused/{hash:016x}"), text, parameters }
    }
}

pub(super) fn run(gpu: &Gpu, launch: &Launch, modules: &Modules) -> Result<Vec<Tensor>> {
    let sources = launch.sources.iter().map(|source| gpu.input(&source.tensor));
    let sources = sources.collect::<Result<Vec<_>>>()?;
    let offsets: Vec<usize> = sources.iter().map(|source| source.data().1).collect();
    let (form, tiling) = Form::new(launch, &offsets, gpu.multiprocessors());
    let module = modules.0.get_or_make(form.clone(), |form| Module::new(launch.program, form));
    if tiling.piece_count().max(tiling.width) > MOST_COUNTED
        || module.parameters.len() > MOST_PARAMETERS
    {
        drop(sources);
        return compose::run(launch);
    }

    let destinations: Vec<Destination> =
        launch.views().iter().map(|view| tiling.destination(view)).collect();
    let mut buffers = Vec::new();
    for (destination, stream) in destinations.iter().zip(&form.results) {
        let (len, adds_in_memory) =
            (destination.dims.iter().product(), stream.adds && form.held.is_none());
        buffers.push(if adds_in_memory {
            gpu.zeros(stream.dtype, len)
        } else {
            gpu.buffer(stream.dtype, len)
        }?);
    }
    let mut results: Vec<_> = buffers.iter_mut().map(Some).collect();
    let mut args = Args::new(gpu);
    for &parameter in &module.parameters {
        args = match parameter {
            Parameter::Source(at) => args.with(&sources[at]),
            Parameter::Result(at) => args.with(results[at].take()),
            Parameter::SourceStride { source, axis } => args.with(
                tiling.strides(&launch.sources[source].view)[axis]
                    * form.sources[source].dtype.size_in_bytes(),
            ),
            Parameter::ResultStride { result, axis } => args.with(
                destinations[result].strides[axis] * form.results[result].dtype.size_in_bytes(),
            ),
            Parameter::AxisLen(axis) => args.with(tiling.axes[axis]),
            Parameter::Pieces => args.with(tiling.pieces()),
            Parameter::PieceLen => args.with(tiling.piece_len),
            Parameter::PieceCount => args.with(tiling.piece_count()),
            Parameter::Width => args.with(tiling.width),
            Parameter::RowLen => args.with(launch.space.row_len()),
            Parameter::Number(op) => match launch.number(op).expect("the step is a number") {
                number if launch.dtype == DType::F64 => args.with(number),
                number => args.with(i64::from((number as f32).to_bits())),
            },
        };
    }
    let blocks = tiling.piece_count().div_ceil(form.pieces_per_block());
    let grid = Grid { blocks, threads: form.threads(), shared_bytes: 0 };
    gpu.launch_text([ptx::ENTRY, &module.name, &module.text], grid, args)?;

    let written = buffers
        .into_iter()
        .zip(destinations)
        .map(|(buffer, to)| untracked(Storage::Cuda(buffer), to.dims));
    written.zip(&launch.targets).map(|(written, target)| target.finish(&written)).collect()
}
