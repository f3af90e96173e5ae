//! Follows the active controller's committed entries, and publishes the image after each.

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::{Descent, Image, Position};
use tokio::time::sleep;

use super::{Claim, Link, LinkError, continuity};
use crate::controller::v1::FollowRequest;
use crate::controller::v1::update::Change;
use crate::json;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub(super) async fn run(link: Arc<Link>) {
    loop {
        let claim = link.active().await;
        let attempt = async {
            follow(&link, claim.clone()).await?;
            sleep(RETRY_PAUSE).await;
            Ok(())
        };
        tokio::select! {
            outcome = attempt => if let Err(error) = outcome {
                return continuity::save_and_fail(&link, error).await;
            },
            () = link.superseded(&claim) => {}
        }
    }
}

/// Returns when the stream breaks, or the voter has nothing that is new enough.
async fn follow(link: &Link, mut claim: Claim) -> Result<(), LinkError> {
    let mut image = link.images.borrow().clone();
    let entry_id = image.entry_id().as_ref().map(json::encode);
    let request = FollowRequest { identity: link.identity(), after: image.position.0, entry_id };
    let Ok(mut updates) = claim.client.follow(request).await.map(tonic::Response::into_inner) else { return Ok(()) };
    let unreadable = |error: serde_json::Error| LinkError::Unreadable(error.to_string());
    while let Ok(Some(update)) = updates.message().await {
        let next = match update.change {
            Some(Change::Entry(entry)) => {
                json::apply(&image, Position(update.position), entry).await.map_err(unreadable)?
            }
            Some(Change::Image(whole)) => {
                let whole = json::decode(whole).await.map_err(unreadable)?;
                if !continuity::admit(link, &claim, &whole).await? {
                    return Ok(());
                }
                whole
            }
            None => return Err(LinkError::Unreadable("an update of an unknown kind".to_owned())),
        };
        if next.position > image.position {
            image = Arc::new(next);
            link.images.send_replace(image.clone());
        }
    }
    Ok(())
}

impl FollowRequest {
    /// The controller's side: where to go on from. Entries mean nothing on top of an image from another history, so a
    /// broker that may have one is treated as having none. It then gets a whole image, and judges that itself.
    pub fn resume_after(&self, committed: &Image) -> serde_json::Result<Position> {
        let entry_id = self.entry_id.as_deref().map(serde_json::from_slice).transpose()?;
        let is_shared = entry_id.is_none_or(|entry_id| committed.descent_from(entry_id) == Descent::Includes);
        Ok(Position(if is_shared { self.after } else { 0 }))
    }
}
