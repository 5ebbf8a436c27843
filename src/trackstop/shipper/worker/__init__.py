"""Carrying journals into MLflow. Only the shipper process runs this."""
