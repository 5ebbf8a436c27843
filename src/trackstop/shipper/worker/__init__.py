"""The shipper process, which carries journals into MLflow. `main` is its entry point."""
