//! Lets a layer that wraps candle-nn's stand in for it.

/// `Deref`, and `From` in both directions, for `struct $name(candle_nn::$name)`.
macro_rules! wraps_stock {
    ($name:ident) => {
        impl std::ops::Deref for $name {
            type Target = candle_nn::$name;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        impl From<candle_nn::$name> for $name {
            fn from(stock: candle_nn::$name) -> Self {
                Self(stock)
            }
        }

        impl From<$name> for candle_nn::$name {
            fn from(layer: $name) -> Self {
                layer.0
            }
        }
    };
}
pub(super) use wraps_stock;
