//! The reuse of a cache, sampling, and text that comes token by token.

use anyhow::Result;
use candle_core::{DType, Device, IndexOp, Tensor};
use candle_finetune::causal_lm::{CausalLm, Config, Pass, Sampler, Sampling, Seen};
use candle_finetune::data::{Encoder, TextStream};
use serde_json::json;

use crate::gguf::{config, gap, model_with, sample, source};
use crate::support::{assert_error, encoder, encoder_named, read_with};

#[test]
fn a_reused_cache_gives_the_logits_of_a_whole_pass() -> Result<()> {
    let long_rope = json!({
        "original_max_position_embeddings": 5,
        "rope_scaling": { "type": "longrope", "short_factor": [1, 1, 1, 1], "long_factor": [2, 5, 7, 9] },
    });
    for config in [config("mistral", json!({ "sliding_window": 3 })), config("phi3", long_rope)] {
        let folder = model_with(&config)?;
        let weights = source(folder.path())?.base.weights(DType::F32, &Device::Cpu)?;
        let model = CausalLm::new(&Config::from_json(&config)?, weights.var_builder())?;
        let mut seen = Seen::default();
        for (tokens, shared) in [
            (&[9u32, 8, 7, 6][..], 0),
            (&[9, 8, 7, 6], 3),
            (&[9, 8, 7, 6, 5, 4, 3], 4),
            (&[9, 8, 7, 6, 5, 40, 3, 2], 5),
            (&[9, 8, 70], 2),
            (&[1, 8, 70, 2], 0),
        ] {
            assert_eq!(seen.shared_with(tokens), shared);
            let ids = Tensor::new(tokens, &Device::Cpu)?.unsqueeze(0)?;
            let whole = model.logits(&model.hidden_states(&ids, Pass::default())?)?;
            let logits = model.next_logits(tokens, &mut seen)?;
            assert!(gap(&logits, &whole.i((0, tokens.len() - 1))?)? < 1e-5, "{tokens:?}");
        }
        assert_error(model.next_logits(&[], &mut seen), "expected [batch, positions]");
    }
    Ok(())
}

#[test]
fn tokens_are_drawn_with_transformers_probabilities() -> Result<()> {
    const DRAWS: usize = 10_000;
    let logits = Tensor::new(&[0.1f32, 0.4, 0.2, 0.3], &Device::Cpu)?.log()?;
    let plain = Sampling { temperature: 1.0, ..Sampling::default() };
    for (sampling, weights) in [
        (Sampling::default(), [0.0, 1.0, 0.0, 0.0]),
        (plain, [1.0, 4.0, 2.0, 3.0]),
        (Sampling { temperature: 0.5, ..plain }, [1.0, 16.0, 4.0, 9.0]),
        (Sampling { temperature: 1e-300, ..plain }, [0.0, 1.0, 0.0, 0.0]),
        (Sampling { top_k: 2, ..plain }, [0.0, 4.0, 0.0, 3.0]),
        (Sampling { top_p: 0.75, ..plain }, [0.0, 4.0, 2.0, 3.0]),
        (Sampling { top_p: 0.75, top_k: 3, ..plain }, [0.0, 4.0, 0.0, 3.0]),
        (Sampling { top_p: 0.0, top_k: 9, ..plain }, [0.0, 1.0, 0.0, 0.0]),
        (Sampling { repetition_penalty: 2.0, ..plain }, [1.0, 1.6, 2.0, 3.0]),
    ] {
        let (mut sampler, mut shares) = (Sampler::new(sampling, 7)?, [0.0f64; 4]);
        for _ in 0..DRAWS {
            shares[sampler.pick(&logits, &[1, 1])? as usize] += 1.0 / DRAWS as f64;
        }
        for (share, weight) in shares.iter().zip(weights) {
            let expected = weight / weights.iter().sum::<f64>();
            // Four standard deviations.
            let bound = 4.0 * (expected * (1.0 - expected) / DRAWS as f64).sqrt() + 1e-9;
            assert!((share - expected).abs() < bound, "{sampling:?}: {shares:?}");
        }
    }
    let broken = Tensor::new(&[0.0, f32::NAN], &Device::Cpu)?;
    assert_error(Sampler::new(plain, 0)?.pick(&broken, &[]), "NaN or infinite");
    Ok(())
}

fn streamed(encoder: &Encoder, before: &[u32], tokens: &[u32]) -> Result<Vec<String>> {
    let mut stream = TextStream::new(encoder, before)?;
    let mut pieces = tokens.iter().map(|&token| stream.push(token)).collect::<Result<Vec<_>>>()?;
    pieces.push(stream.finish()?);
    Ok(pieces)
}

#[test]
fn streamed_text_has_whole_characters_and_its_spaces() -> Result<()> {
    const REST: &str = " tide  é 你好 🦙 and 🦙";
    let of_pieces = source(&sample())?.encoder(None, "2026-01-31")?;
    for encoder in [encoder(None), of_pieces] {
        let all = encoder.text_prompt(&format!("the{REST}"))?;
        let (before, rest) = all.split_at(encoder.text_prompt("the")?.len());
        let pieces = streamed(&encoder, before, rest)?;
        assert_eq!((pieces.concat().as_str(), pieces[rest.len()].as_str()), (REST, ""));

        // A character that is cut short, at the end and before more text.
        let cut = streamed(&encoder, before, &rest[..rest.len() - 1])?.concat();
        assert_eq!(cut.trim_end_matches('\u{fffd}'), REST.trim_end_matches('🦙'));
        assert!(cut.ends_with('\u{fffd}'));
        let broken = [rest, &rest[rest.len() - 1..], rest].concat();
        assert_eq!(streamed(&encoder, before, &broken)?.concat(), format!("{REST}\u{fffd}{REST}"));
    }
    Ok(())
}

#[test]
fn a_prompt_has_the_tokens_that_it_had_in_training() -> Result<()> {
    let chat = json!({ "messages": [
        { "role": "system", "content": "Be brief." }, { "role": "user", "content": "Why?" },
        { "role": "assistant", "content": "Because." },
    ] });
    let pair = json!({ "prompt": "Why?", "completion": " Because." });
    for encoder in [encoder(None), encoder_named("moving")] {
        let of_chat = encoder.chat_prompt(&[["system", "Be brief."], ["user", "Why?"]])?;
        for (record, prompt) in [(&chat, of_chat), (&pair, encoder.text_prompt("Why?")?)] {
            let dataset = read_with(&encoder, "data.jsonl", record.to_string(), 500)?;
            let example = dataset.examples().next().unwrap();
            let length = example.labels().iter().position(|&label| label >= 0).unwrap();
            assert_eq!(prompt, example.tokens()[..length]);
        }
    }
    Ok(())
}
