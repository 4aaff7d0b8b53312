//! Grids of positions and of features that stock resizes or crops otherwise than the reference.

use super::Files::Only;
use super::Rule;

pub const RULES: &[Rule] = &[
    Rule {
        reason: "It takes any size of image. Stock's `w` is the height, and its table has no row for the class token",
        files: Only(&["dinov2reg4"]),
        edits: &[
            ("if (w != IMG_SIZE) <...> }", ""),
            ("let n = self.pos_embed.dim(1)? - 1;", "let n = self.pos_embed.dim(1)?;"),
            ("let npatch = xs.dim(1)? - 1;", "let npatch = xs.dim(1)?;"),
            (
                "patch_pos_embed.upsample_nearest2d(h0 as usize, w0 as usize)",
                "crate::mend::antialiased_bicubic(&patch_pos_embed, w0 as usize, h0 as usize)",
            ),
        ],
    },
    Rule {
        reason: "The checkpoint's rotary table fits one size, and any other must not panic",
        files: Only(&["eva2"]),
        edits: &[(
            "if (w != IMG_SIZE) <...> }",
            r#"crate::mend::require_side("eva2", xs, IMG_SIZE)?;"#,
        )],
    },
    Rule {
        reason: "Another shape with as many patches would get the positions of a square",
        files: Only(&["beit"]),
        edits: &[(
            "let xs = self.patch_embed.forward",
            r#"crate::mend::require_side("beit", xs, IMG_SIZE)?; let xs = self.patch_embed.forward"#,
        )],
    },
    Rule {
        reason: "The same",
        files: Only(&["hiera"]),
        edits: &[(
            "let xs = xs.apply(&proj)?; let (b, c, _, _)",
            r#"crate::mend::require_side("hiera", xs, 224)?; let xs = xs.apply(&proj)?; let (b, c, _, _)"#,
        )],
    },
    Rule {
        reason: "The reference's resizing is bilinear, and its classifier has a bias",
        files: Only(&["segformer"]),
        edits: &[
            (
                "hidden_state.upsample_nearest2d( <...> )",
                "candle_nn::ops::upsample_bilinear2d(&hidden_state, $1, false)",
            ),
            ("let classifier = conv2d_no_bias(", "let classifier = candle_nn::conv2d("),
        ],
    },
    Rule {
        reason: "It is bilinear here too, with aligned corners",
        files: Only(&["depth_anything_v2"]),
        edits: &[(
            "out.interpolate2d( <...> )",
            "candle_nn::ops::upsample_bilinear2d(&out, $1, true)",
        )],
    },
    Rule {
        reason: "And for the logits of a mask",
        files: Only(&["segment_anything/sam"]),
        edits: &[(
            "low_res_mask .upsample_nearest2d( <...> )",
            "candle_nn::ops::upsample_bilinear2d(&low_res_mask, $1, false)",
        )],
    },
    Rule {
        reason: "Rows are cropped by the height",
        files: Only(&["llava/mod"]),
        edits: &[("padding..current_width - padding, ..", "padding..current_height - padding, ..")],
    },
    Rule {
        reason: "The reference's resizing is bicubic",
        files: Only(&["wuerstchen/diffnext"]),
        edits: &[("effnet.interpolate2d(", "crate::mend::aligned_antialiased_bicubic(effnet, ")],
    },
    Rule {
        reason: "Any stage may need windows. Stock pads the channels and the columns for them, and never crops",
        files: Only(&["efficientvit"]),
        edits: &[
            ("let win_res = 7;", "let win_res = RESOLUTIONS[stage].min(7);"),
            ("if RESOLUTIONS[stage] > win_res", "if (h, w) != (win_res, win_res)"),
            ("pad_with_zeros(D::Minus1, 0, pad_r)", "pad_with_zeros(2, 0, pad_r)"),
            ("pad_with_zeros(D::Minus2, 0, pad_b)", "pad_with_zeros(1, 0, pad_b)"),
            (
                ".reshape((b, ph, pw, c))?",
                ".reshape((b, ph, pw, c))?.narrow(1, 0, h)?.narrow(2, 0, w)?",
            ),
        ],
    },
    Rule {
        reason: "Stock leaves out the bias for the offset between two positions, and its head has another epsilon",
        files: Only(&["efficientvit"]),
        edits: &[
            (
                "let key_dim = 16;",
                r#"let key_dim = 16; let side = RESOLUTIONS[stage].min(7);
                let biases = vb.get((heads, side * side), "attention_biases")?;
                let offsets = crate::mend::grid_offsets(side, vb.device())?;"#,
            ),
            (
                "let att = softmax(&att,",
                "let bias = biases.get(i)?.index_select(&offsets, 0)?.reshape((h * w, h * w))?;
                let att = softmax(&att.broadcast_add(&bias)?,",
            ),
            ("batch_norm(outputs, 1e-6,", "batch_norm(outputs, 1e-5,"),
        ],
    },
];
