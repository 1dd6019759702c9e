//! The agent's terminal. Text reaches the screen only as a [`line::Line`], which holds no control code.

mod keyboard;
mod line;
mod markdown;
mod screen;
mod view;

pub use self::keyboard::{Answer, Editor, Unechoed};
pub use self::view::View;
