//! The losses as an SVG chart.

/// It tells a run's chart from a file of the user's.
pub const OPENING: &str = r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 730 410" font-family="sans-serif" font-size="13">"#;
// The edges of the plot.
const LEFT: f64 = 60.0;
const RIGHT: f64 = 700.0;
const TOP: f64 = 40.0;
const BOTTOM: f64 = 360.0;
/// A longer curve is drawn as the means of runs of points.
const MOST_POINTS: usize = 600;
const MOST_DOTS: usize = 30;
const CURVES: [(&str, &str); 2] = [("training loss", "#0072b2"), ("validation loss", "#d55e00")];

/// Each curve is a list of steps with their losses.
pub fn svg(curves: &[Vec<[f64; 2]>; 2], steps: usize) -> String {
    let highest = curves.iter().flatten().map(|[_, loss]| *loss).fold(1e-3, f64::max);
    let (loss_tick, step_tick) = (tick_for(highest), tick_for(steps as f64).max(1.0));
    let top = (highest / loss_tick).ceil() * loss_tick;
    let x = |step: f64| LEFT + (RIGHT - LEFT) * step / steps as f64;
    let y = |loss: f64| BOTTOM - (BOTTOM - TOP) * loss / top;

    let mut parts = vec![
        OPENING.to_owned(),
        r#"<rect width="730" height="410" fill="white"/><text x="380" y="400" text-anchor="middle">step</text>"#.to_owned(),
    ];
    let decimals = (-loss_tick.log10().floor()).max(0.0) as usize;
    for loss in (0..=(top / loss_tick).round() as usize).map(|count| count as f64 * loss_tick) {
        let y = y(loss);
        parts.push(format!(r#"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="gainsboro"/>"#));
        parts.push(format!(
            r#"<text x="52" y="{y:.1}" dy="4" text-anchor="end">{loss:.decimals$}</text>"#
        ));
    }
    for step in (0..=steps).step_by(step_tick as usize) {
        parts.push(format!(
            r#"<text x="{:.1}" y="380" text-anchor="middle">{step}</text>"#,
            x(step as f64)
        ));
    }
    let drawn = curves.iter().zip(CURVES).filter(|(points, _)| !points.is_empty());
    for (place, (points, (name, colour))) in drawn.enumerate() {
        let mean = |run: &[[f64; 2]], axis: usize| {
            run.iter().map(|point| point[axis]).sum::<f64>() / run.len() as f64
        };
        let runs = points.chunks(points.len().div_ceil(MOST_POINTS));
        let line: String =
            runs.map(|run| format!("{:.1},{:.1} ", x(mean(run, 0)), y(mean(run, 1)))).collect();
        parts.push(format!(
            r#"<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>"#
        ));
        // A few points are measurements, and the line between them is not.
        for [step, loss] in points.iter().filter(|_| points.len() <= MOST_DOTS) {
            parts.push(format!(
                r#"<circle cx="{:.1}" cy="{:.1}" r="3" fill="{colour}"/>"#,
                x(*step),
                y(*loss)
            ));
        }
        parts.push(format!(
            r#"<text x="{}" y="24" fill="{colour}">{name}</text>"#,
            LEFT + 110.0 * place as f64
        ));
    }
    parts.join("\n") + "\n</svg>\n"
}

/// 1, 2 or 5 times a power of ten, so that `span` has at most eight ticks.
fn tick_for(span: f64) -> f64 {
    let power = 10f64.powf((span / 8.0).log10().floor());
    [1.0, 2.0, 5.0]
        .map(|digit| digit * power)
        .into_iter()
        .find(|tick| span / tick <= 8.0)
        .unwrap_or(10.0 * power)
}
