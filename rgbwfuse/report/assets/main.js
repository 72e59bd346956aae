// View listeners run in registration order. `initLinks` sets the first view, so it comes last.

initScores();
initImages();
initViewer();
initOverview();
initHistograms();
initLinks();
addEventListener("focusin", revealFocus);
