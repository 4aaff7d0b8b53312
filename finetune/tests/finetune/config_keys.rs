//! Every key of a config is followed or refused. tools/pytorch/make_config_key_fixtures.py varies them.
#![cfg(not(feature = "cuda"))]

use anyhow::Result;
use candle_core::DType;
use candle_finetune::causal_lm::CausalLm;
use candle_fused::VarBuilder;
use reference_fixtures::{Fixture, Group, Variant, check_variants, device};
use serde_json::json;

use crate::causal_lm::{OLDER, config_of, loss_of};

#[test]
fn each_key_of_a_config_is_followed_or_named_in_an_error() -> Result<()> {
    let followed = check_variants(
        &OLDER,
        |_| DType::F64,
        |fixture, vb| {
            let (model, fixture) = (CausalLm::new(&config_of(fixture)?, vb)?, fixture.clone());
            Ok(move || loss_of(&model, &fixture, false))
        },
    )?;
    assert!(followed >= 1250, "fewer variants are followed than were: {followed}");
    Ok(())
}

#[test]
fn no_number_in_a_config_is_a_panic_or_an_abort() -> Result<()> {
    for name in OLDER {
        let mut fixture = Fixture::read(name);
        let vb = VarBuilder::from_tensors(fixture.tensors(DType::F32)?, DType::F32, &device());
        let group = Group::all_of(name)?.remove(0);
        for Variant { path, .. } in
            group.variants.into_iter().filter(|variant| variant.value.is_number())
        {
            for value in [json!(0), json!(1), json!(-3), json!(1u64 << 40), json!(u64::MAX)] {
                fixture.config = Variant { path: path.clone(), value, ..Variant::default() }
                    .apply(group.config.clone());
                // Some of these values are valid.
                let model =
                    config_of(&fixture).and_then(|config| CausalLm::new(&config, vb.clone()));
                drop(model.map(|model| model.generate(&[3, 4], 2, &[])));
            }
        }
    }
    Ok(())
}
