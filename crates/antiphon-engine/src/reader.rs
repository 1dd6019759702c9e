//! What the scheduler needs from whoever understands a reply.

use antiphon_protocol::{Piece, Stop};

use crate::{Error, Token};

/// Follows one reply token by token: holds it to its grammar and turns it into pieces.
///
/// A token that has been accepted is final, so a reader never has to step back.
pub(crate) trait Reader: Send {
    /// Sets the logit of every token that may not come next to negative infinity.
    fn restrict(&mut self, logits: &mut [f32]) -> Result<(), Error>;

    /// The tokens that must come next whatever the model thinks. Each is then passed to `accept`.
    fn forced(&mut self) -> Vec<Token>;

    /// Takes the next token. Returns why the reply ends, if this token ends it.
    fn accept(&mut self, token: Token, pieces: &mut Vec<Piece>) -> Result<Option<Stop>, Error>;

    /// Gives up text that was held back, because a limit cut the reply off.
    fn cut_off(&mut self, pieces: &mut Vec<Piece>);
}
