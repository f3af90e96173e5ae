//! Fetches the committed metadata entries from the active controller, and publishes a new image after each.

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::{Descent, MetadataImage, MetadataOffset};
use tokio::time::sleep;

use super::{ActiveController, Link, LinkError, rollback};
use crate::controller::v1::FollowRequest;
use crate::controller::v1::update::Change;
use crate::json;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub(super) async fn run(link: Arc<Link>) {
    loop {
        let controller = link.active().await;
        let attempt = async {
            follow(&link, controller.clone()).await?;
            sleep(RETRY_PAUSE).await;
            Ok(())
        };
        tokio::select! {
            outcome = attempt => if let Err(error) = outcome {
                return rollback::save_and_fail(&link, error).await;
            },
            () = link.superseded(&controller) => {}
        }
    }
}

/// Applies one stream of updates. Returns when the stream breaks, or when the controller's image is older than ours.
async fn follow(link: &Link, mut controller: ActiveController) -> Result<(), LinkError> {
    let mut image = link.images.borrow().clone();
    let entry_id = image.entry_id().as_ref().map(json::encode);
    let request = FollowRequest { identity: link.identity(), after: image.position.0, entry_id };
    let Ok(mut updates) = controller.client.follow(request).await.map(tonic::Response::into_inner) else {
        return Ok(());
    };
    let unreadable = |error: serde_json::Error| LinkError::Unreadable(error.to_string());
    while let Ok(Some(update)) = updates.message().await {
        let next = match update.change {
            Some(Change::Entry(entry)) => {
                json::apply(&link.env, &image, MetadataOffset(update.position), entry).await.map_err(unreadable)?
            }
            Some(Change::Image(whole)) => {
                let whole = json::decode(&link.env, whole).await.map_err(unreadable)?;
                if !rollback::check_image(link, &controller, &whole).await? {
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
    /// Returns the position after which the controller resumes sending. Entries cannot be applied to an image from
    /// another history, so a broker that may have such an image starts from zero. It then gets a full image, and checks
    /// that for a rollback itself.
    pub fn resume_after(&self, committed: &MetadataImage) -> serde_json::Result<MetadataOffset> {
        let entry_id = self.entry_id.as_deref().map(serde_json::from_slice).transpose()?;
        let is_shared = entry_id.is_none_or(|entry_id| committed.descent_from(entry_id) == Descent::Includes);
        Ok(MetadataOffset(if is_shared { self.after } else { 0 }))
    }
}
