//! Other people's custom ops in the crate's backward pass.

use anyhow::Result;
use candle_core::backend::BackendStorage;
use candle_core::{
    CpuStorage, CustomOp1, CustomOp2, CustomOp3, DType, Device, Layout, Shape, Tensor, Var,
};
use candle_fused::{backward, ops};

use crate::support::*;

type Gradient = Option<Tensor>;
type Forward = candle_core::Result<(CpuStorage, Shape)>;

/// Returns its first argument. Its backward gives each argument what the function makes of the gradient
/// and of that argument's position.
struct First(fn(&Tensor, f64) -> Gradient);

fn copied(storage: &CpuStorage, layout: &Layout) -> Forward {
    Ok((storage.to_dtype(layout, storage.dtype())?, layout.shape().clone()))
}

impl CustomOp1 for First {
    fn name(&self) -> &'static str {
        "first"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Forward {
        copied(storage, layout)
    }

    fn bwd(&self, x: &Tensor, _: &Tensor, g: &Tensor) -> candle_core::Result<Gradient> {
        assert!(x.track_op() && g.is_contiguous() && g.layout().start_offset() == 0);
        Ok(self.0(g, 1.0))
    }
}

impl CustomOp2 for First {
    fn name(&self) -> &'static str {
        "first"
    }

    fn cpu_fwd(
        &self,
        storage: &CpuStorage,
        layout: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Forward {
        copied(storage, layout)
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        g: &Tensor,
    ) -> candle_core::Result<(Gradient, Gradient)> {
        Ok((self.0(g, 1.0), self.0(g, 2.0)))
    }
}

impl CustomOp3 for First {
    fn name(&self) -> &'static str {
        "first"
    }

    fn cpu_fwd(
        &self,
        storage: &CpuStorage,
        layout: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Forward {
        copied(storage, layout)
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        g: &Tensor,
    ) -> candle_core::Result<(Gradient, Gradient, Gradient)> {
        Ok((self.0(g, 1.0), self.0(g, 2.0), self.0(g, 3.0)))
    }
}

fn variable() -> Tensor {
    Var::new(&[1f64, 1.0], &Device::Cpu).unwrap().into_inner()
}

#[test]
fn each_argument_gets_what_bwd_gives_it() -> Result<()> {
    let (by_position, [a, b, c]) = (|| First(|g, at| (g * at).ok()), [(); 3].map(|()| variable()));
    let parts = [
        a.apply_op1(by_position())?,
        a.apply_op1(by_position())?.sum_keepdim(0)?,
        b.detach().apply_op2(&a.relu()?, by_position())?,
        b.apply_op3(&c, &a, by_position())?,
    ];
    let loss = Tensor::cat(&parts, 0)?.sqr()?;
    for grads in [backward(&loss)?, ops::add(&loss, &loss.detach())?.backward()?] {
        let found = [&a, &b, &c].map(|x| values(grads.get(x).unwrap())[1]);
        assert_eq!(found, [2.0 + 4.0 + 4.0 + 6.0, 2.0, 4.0]);
    }
    Ok(())
}

#[test]
fn a_bwd_may_leave_a_tracked_result_without_a_gradient() -> Result<()> {
    let [a, b] = [(); 2].map(|()| variable());
    let loss = a.apply_op2(&b.exp()?, First(|g, at| (at == 1.0).then(|| g.clone())))?;
    for grads in [backward(&loss)?, ops::add(&loss, &loss.detach())?.backward()?] {
        assert_eq!(values(grads.get(&a).unwrap()), [1.0; 2]);
        assert!(grads.get(&b).is_none());
    }
    Ok(())
}

#[test]
fn a_gradient_of_the_wrong_kind_is_an_error() -> Result<()> {
    let through = |op| backward(&variable().apply_op1(op)?);
    assert_error(
        through(First(|g, _| g.sum_all().ok())),
        "first: a gradient from bwd has shape []",
    );
    assert_error(through(First(|g, _| g.to_dtype(DType::F32).ok())), "has dtype F32, expected F64");
    Ok(())
}
