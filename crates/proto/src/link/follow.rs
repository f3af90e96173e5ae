//! Follows the active controller's committed entries, and publishes the image after each.

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::Position;
use tokio::time::sleep;

use super::{Claim, Link, LinkError};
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
            Ok::<_, serde_json::Error>(())
        };
        tokio::select! {
            outcome = attempt => if let Err(error) = outcome {
                return link.fail(LinkError::Unreadable(error.to_string()));
            },
            () = link.superseded(&claim) => {}
        }
    }
}

/// Returns when the stream breaks.
async fn follow(link: &Link, mut claim: Claim) -> serde_json::Result<()> {
    let mut image = link.images.borrow().clone();
    let request = FollowRequest { identity: link.identity(), after: image.position.0 };
    let Ok(mut updates) = claim.client.follow(request).await.map(tonic::Response::into_inner) else { return Ok(()) };
    while let Ok(Some(update)) = updates.message().await {
        let position = Position(update.position);
        image = Arc::new(match update.change {
            _ if position <= image.position => continue,
            Some(Change::Entry(entry)) => json::apply(&image, position, entry).await?,
            Some(Change::Image(whole)) => json::decode(whole).await?,
            None => return Err(serde::de::Error::custom("an update of an unknown kind")),
        });
        link.images.send_replace(image.clone());
    }
    Ok(())
}
